//! What a pool does when a queue is full: `reserve`, `priority` and `overflow`.

use std::net::UdpSocket;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use aya::EbpfLoader;
use aya::programs::{Xdp, XdpMode};
use nix::sys::socket::{setsockopt, sockopt};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, Wire, binary, eventually, pin_to_cpu, scaled, use_real_time_priority};

use crate::lifecycle::no_gap::resources::PINS;
use crate::support::testbed::{MODES, TIMEOUT, Testbed};

const URGENT: u16 = 22;

fn config(mode: &str, pool: &str) -> String {
    format!(
        "interfaces.eth0 = {{ mode = '{mode}', default = 'cpu:workers' }}
        pools.workers = {{ {pool} }}
        rules = [{{ name = 'ssh', dport = {URGENT}, priority = true, action = 'cpu:workers' }}]"
    )
}

/// A packet to an address that the host does not have, so that nothing answers.
fn flood_packet(bed: &Testbed) -> Packet {
    bed.peers[0].udp(9).to("192.0.2.1", 9)
}

/// Runs `work` on CPU 0 at real-time priority, which starves that CPU's cpumap thread. Then waits
/// for the queues to drain.
fn occupy_cpu_0(bed: &Testbed, work: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| (pin_to_cpu(0), use_real_time_priority(), work()));
    });
    eventually("the queues have drained", || {
        let counts = bed.metrics();
        counts.sum("cpumap_enqueued_packets_total") == counts.sum("cpumap_processed_packets_total")
    });
}

/// Runs `send` on CPU 1 while CPU 0 spins. Sending from CPU 0 would not do: Linux 6.1 may defer
/// receiving to a kernel thread, which would starve too.
fn overload_cpu_0(bed: &Testbed, send: impl FnOnce() + Send) {
    let (start, started) = mpsc::channel();
    thread::scope(|scope| {
        let sender = scope.spawn(move || {
            pin_to_cpu(1);
            started.recv().unwrap();
            send();
        });
        occupy_cpu_0(bed, move || {
            start.send(()).unwrap();
            let began = Instant::now();
            while !sender.is_finished() && began.elapsed() < TIMEOUT {}
        });
    });
}

fn lost(bed: &Testbed) -> u64 {
    let counts = bed.metrics();
    counts.sum("cpumap_dropped_packets_total")
        + counts.sum("dropped_packets_total reason=congestion")
}

fn wait_until_all_arrive(bed: &Testbed) {
    let arrivals = Wire::open("eth0").listening();
    eventually("all packets arrive again", || {
        bed.send(&flood_packet(bed), 100);
        arrivals.drain().len() == 100
    });
}

#[needs(idle_cpus)]
#[test]
fn priority_packets_arrive_while_most_of_a_flood_is_lost() {
    let (rounds, urgent_in_round) = (scaled(40, 3), 50);
    let (urgent_sent, all_sent) = (rounds * urgent_in_round, rounds * urgent_in_round * 20);
    for (mode, reserve) in [(MODES[0], 0), (MODES[0], 64), (MODES[1], 64)] {
        let bed = Testbed::new(
            1,
            &config(mode, &format!("cpus = '0', queue_size = 256, reserve = {reserve}")),
        );
        let socket = UdpSocket::bind((bed.peers[0].address(1), URGENT)).unwrap();
        socket.set_nonblocking(true).unwrap();
        // The kernel may charge each frame a whole page of the socket's buffer.
        setsockopt(&socket, sockopt::RcvBufForce, &(1 << 20)).unwrap();
        let (flood, urgent) = (flood_packet(&bed).bytes(), bed.peers[0].udp(URGENT).bytes());
        let frames =
            || (1..=urgent_in_round * 20).map(|n| if n % 20 == 0 { &urgent } else { &flood });
        let (wire, mut arrived) = (bed.wire(), 0);
        for _ in 0..rounds {
            overload_cpu_0(&bed, || wire.send(frames()));
            arrived += std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count() as u64;
        }
        println!(
            "{mode}, reserve {reserve}: {arrived} of {urgent_sent} arrived, {} of {all_sent} lost",
            lost(&bed)
        );
        assert!(lost(&bed) > all_sent / 2);
        bed.expect_balance();
        if reserve == 0 {
            assert!(arrived < urgent_sent / 2);
            continue;
        }
        bed.expect("cpumap_dropped_packets_total", 0);
        bed.expect("packets_total action=redirect", all_sent - lost(&bed));
        eventually("every priority packet has arrived", || {
            arrived += u64::from(socket.recv(&mut [0]).is_ok());
            arrived == urgent_sent
        });
        assert!(bed.try_ctl("doctor").stdout.contains("full queues have lost"));
    }
}

#[needs(idle_cpus)]
#[test]
fn an_overloaded_cpu_spills_to_an_idle_one() {
    let (count, pool) = (scaled(20_000, 4000), "cpus = '0-1', queue_size = 1024");
    let mut bed = Testbed::new(1, &config("native", pool));
    let steered_to = |packet: &Packet| {
        let Packet { src, dst, sport, dport, .. } = packet;
        let flow = format!("--src {src} --dst {dst} --proto udp --sport {sport} --dport {dport}");
        bed.json(&format!("explain --interface eth0 {flow}"))["cpu"].clone()
    };
    let mut flows = (1024..1124).map(|sport| Packet { sport, ..flood_packet(&bed) });
    let (frame, wire) = (flows.find(|packet| steered_to(packet) == 0).unwrap().bytes(), bed.wire());
    occupy_cpu_0(&bed, || wire.repeat(&frame, count as usize));
    let without = lost(&bed);

    bed.ctl("pool set workers --overflow spill");
    // CPU 1 must drain its queue at once, whatever else the machine is doing.
    bed.daemon.prioritize_pool_thread(1);
    occupy_cpu_0(&bed, || wire.repeat(&frame, count as usize));
    let with = lost(&bed) - without;
    println!("of {count}, {without} were lost without spilling, and {with} with it");
    assert!(without > count / scaled(2, 10) && with * 10 <= without);
    bed.expect_balance();

    let spilled = bed.metrics().sum("cpumap_enqueued_packets_total cpu=1");
    bed.daemon.kill();
    bed.daemon.resume();
    bed.expect("pool_spilled_packets_total pool=workers", spilled);
    assert!(bed.ctl("stats").stdout.contains("Spills"));

    // While its own queue has room, a flow stays there.
    occupy_cpu_0(&bed, || wire.repeat(&frame, 500));
    bed.expect("pool_spilled_packets_total pool=workers", spilled);
}

#[test]
fn a_queue_that_only_looks_full_recovers_without_the_daemon() {
    let mut bed = Testbed::new(1, &config("native", "cpus = '1', reserve = 64"));
    let (program, frame) = (bed.program("eth0"), flood_packet(&bed).bytes());
    bed.daemon.kill();
    // A BPF test run counts its packets as queued, but no tracepoint ever reports them as dequeued.
    let urgent = bed.peers[0].udp(URGENT).bytes();
    assert_eq!(program.run(&urgent, 100_000).0, Program::REDIRECT);
    assert!((0..3).any(|_| program.verdict(&frame) == Program::DROP));
    wait_until_all_arrive(&bed);
}

#[test]
fn a_queue_whose_events_stop_for_good_is_used_all_the_same() {
    let bed = Testbed::new(1, &config("native", "cpus = '1', queue_size = 256, reserve = 64"));
    std::fs::remove_file(Path::new(PINS).join("ledger-1/queues-1/xdpd_dequeue")).unwrap();
    eventually("the queue looks full", || {
        bed.send(&flood_packet(&bed), 100);
        bed.metrics().sum("dropped_packets_total reason=congestion") > 0
    });
    wait_until_all_arrive(&bed);
}

#[test]
fn an_overflow_is_forgotten_once_the_queue_has_drained() {
    let bed = Testbed::new(1, &config("native", "cpus = '0', queue_size = 256, reserve = 64"));
    let (wire, urgent) = (bed.wire(), flood_packet(&bed).to("192.0.2.1", URGENT).bytes());
    overload_cpu_0(&bed, || wire.repeat(&urgent, 1000));
    let before = lost(&bed);
    assert!(before > 500);
    overload_cpu_0(&bed, || wire.repeat(&flood_packet(&bed).bytes(), 100));
    assert_eq!(lost(&bed), before);
}

#[test]
fn the_guard_sees_a_flood_that_is_lost_to_congestion() {
    let pool = config("native", "cpus = '0', queue_size = 4, reserve = 3");
    let bed = Testbed::new(1, &format!("{pool}\n[guard]\nmode = 'report'\nthreshold = '500/s'"));
    let (wire, frame) = (bed.wire(), bed.peers[0].udp(9).bytes());
    eventually("it has found an attack", || {
        overload_cpu_0(&bed, || wire.repeat(&frame, 2000));
        bed.metrics().sum("guard_attacks_total") > 0
    });
}

#[test]
fn packets_that_nobody_counted_do_not_hide_a_full_queue() {
    let bed = Testbed::new(2, &config("native", "cpus = '0', queue_size = 256, reserve = 64"));
    let mut loader = EbpfLoader::new();
    loader.map_pin_path("CPUS", Path::new(PINS).join("ledger-1/cpus"));
    let mut stranger = loader.load_file(binary("baselines.bpf.o")).unwrap();
    let program: &mut Xdp = stranger.program_mut("to_first_cpu").unwrap().try_into().unwrap();
    program.load().unwrap();
    program.attach("eth1", XdpMode::Driver).unwrap();
    let (wires, frame) = ([bed.peers[1].wire(), bed.wire()], flood_packet(&bed).bytes());
    overload_cpu_0(&bed, || wires.iter().for_each(|wire| wire.repeat(&frame, 300)));
    assert!(bed.metrics().sum("dropped_packets_total reason=congestion") > 250);
}

#[test]
fn other_pools_pay_nothing() {
    let bed =
        Testbed::new(1, "interfaces.eth0.default = 'cpu:workers'\npools.workers.cpus = '0-1'");
    let cost = || {
        let is_watched = Path::new(PINS).join("ledger-1/queues-1").exists();
        (bed.interface("eth0")["instructions"].as_u64().unwrap(), is_watched)
    };
    let plain = cost();
    assert!(!plain.1);
    for (on, off) in [("--reserve 8", "--reserve 0"), ("--overflow spill", "--overflow drop")] {
        bed.ctl(&format!("pool set workers {on}"));
        assert!(cost().0 > plain.0 && cost().1);
        bed.ctl(&format!("pool set workers {off}"));
        eventually("it costs what it did", || cost() == plain);
    }
}

#[test]
fn the_settings_are_checked_and_listed() {
    let bed = Testbed::new(1, &config("native", "cpus = '0-1', queue_size = 64"));
    bed.try_ctl("pool set workers --reserve 49")
        .ends(1, &["no place in a queue of 64", "48 or less"]);
    bed.try_ctl("pool set workers --overflow keep").ends(1, &["overflow", "spill"]);
    bed.try_ctl("rule add web --dport 80 --priority --action pass").ends(1, &["cpu:POOL"]);
    bed.ctl("pool set workers --reserve 8 --overflow spill");
    bed.ctl("rule add web --dport 80 --priority --action cpu:workers");
    let settings = &bed.json("pool list")["pools"][0]["settings"];
    assert_eq!((&settings["reserve"], &settings["overflow"]), (&8.into(), &"spill".into()));
    assert_eq!(bed.ctl("rule list").stdout.matches("priority").count(), 2);
    bed.expect("pool_spilled_packets_total pool=workers", 0);
}
