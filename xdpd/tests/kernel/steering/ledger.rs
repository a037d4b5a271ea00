//! The ledger accounts for each redirected packet exactly once, and counts only this daemon's
//! packets.

use std::{fs, thread};

use aya::Ebpf;
use aya::maps::{CpuMap, DevMap};
use aya::programs::{Xdp, XdpMode};
use nix::net::if_::if_nametoindex;
use xdpd_lab::{binary, run, scaled};

use crate::support::testbed::{MODES, TIMEOUT, Testbed, defer_napi};

const STEERED: u16 = 1;
const FORWARDED: u16 = 2;
const BOUNCED: u16 = 3;
/// Fewer than a veth's ring holds, so that no egress loses any.
const FEW: u64 = 200;

fn config(mode: &str, queue_size: u32) -> String {
    format!(
        "rules = [
            {{ name = 'steer', dport = {STEERED}, action = 'cpu:first' }},
            {{ name = 'forward', dport = {FORWARDED}, action = 'forward:out' }},
            {{ name = 'bounce', dport = {BOUNCED}, action = 'tx' }},
        ]
        interfaces.eth0.mode = '{mode}'
        pools.first = {{ cpus = '0', queue_size = {queue_size} }}
        forwards.out.devices = ['eth1']"
    )
}

/// Sends to an address that the host does not have, so that nothing answers.
fn send(bed: &Testbed, port: u16, count: u64) {
    bed.send(&bed.peers[0].udp(port).to("192.0.2.1", port), count as usize);
}

/// Checks that the ledger balances: in the metrics, in the API for each kind of target, and in
/// `xdpctl stats`.
#[track_caller]
fn balances(bed: &Testbed, redirects: u64) {
    bed.expect("packets_total action=redirect", redirects);
    bed.expect_balance();
    let stats = bed.stats();
    for ledger in stats.target_ledgers.values().chain(&stats.ledger) {
        assert!(ledger.balanced && ledger.inexact.is_empty(), "{ledger:?}");
    }
    assert_eq!(stats.ledger.unwrap().redirect, redirects);
    assert!(bed.ctl("stats").stdout.ends_with("The ledger is balanced.\n"));
}

#[also_on(linux_6_1, arm64)]
#[test]
fn all_is_well() {
    for mode in MODES {
        let bed = Testbed::new(2, &config(mode, 2048));
        send(&bed, STEERED, 1000);
        send(&bed, FORWARDED, FEW);
        balances(&bed, 1000 + FEW);
        bed.expect("cpumap_enqueued_packets_total cpu=0", 1000);
        bed.expect("cpumap_processed_packets_total cpu=0", 1000);
        let sent = if mode == "native" { FEW } else { 0 };
        bed.expect("devmap_sent_packets_total interface=eth0 egress=eth1", sent);
        bed.expect("unconfirmed_packets_total interface=eth0", FEW - sent);
        bed.expect("bytes_total action=redirect", (1000 + FEW) * 60);
    }
}

#[also_on(linux_6_1, arm64)]
#[test]
fn a_cpumap_queue_overflows() {
    for mode in MODES {
        let (bed, count) = (Testbed::new(2, &config(mode, 4)), scaled(20_000, 2000));
        // The cpumap thread cannot run while its CPU processes a NAPI batch, so the queue
        // overflows.
        defer_napi("eth0", 0);
        send(&bed, STEERED, count);
        balances(&bed, count);
        let dropped = bed.metrics().sum("cpumap_dropped_packets_total cpu=0");
        println!("{mode}: {dropped} of {count} were dropped");
        assert!(dropped > 0);
        bed.expect("cpumap_processed_packets_total cpu=0", count - dropped);
        bed.expect("redirect_errors_total", 0);
    }
}

#[test]
fn the_egress_is_down() {
    for mode in MODES {
        let bed = Testbed::new(2, &config(mode, 2048));
        run("ip link set eth1 down");
        send(&bed, FORWARDED, FEW);
        balances(&bed, FEW);
        bed.expect("redirect_errors_total interface=eth0 target=forward errno=ENETDOWN", FEW);
        assert!(bed.ctl("stats").stdout.contains("ENETDOWN"));
    }
}

#[test]
fn the_egress_peer_cannot_take_xdp_frames() {
    let bed = Testbed::new(2, &config("native", 2048));
    bed.peers[1].namespace.run("ethtool -K wire gro off");
    send(&bed, FORWARDED, FEW);
    balances(&bed, FEW);
    // Newer kernels refuse the redirect. In older ones, the driver refuses the frames.
    let counts = [
        "redirect_errors_total target=forward errno=EOPNOTSUPP",
        "transmit_errors_total target=forward errno=ENXIO",
        "devmap_dropped_packets_total egress=eth1",
    ];
    let counts = counts.map(|query| bed.metrics().sum(query));
    assert!(counts == [FEW, 0, 0] || counts == [0, FEW, FEW], "{counts:?}");
}

#[test]
fn frames_are_over_the_egress_mtu() {
    for mode in MODES {
        let bed = Testbed::new(2, &config(mode, 2048));
        run("ip link set eth1 mtu 1000");
        bed.send(&bed.peers[0].udp(FORWARDED).with(|packet| packet.payload = vec![0; 1200]), 10);
        balances(&bed, 10);
        bed.expect("redirect_errors_total errno=EMSGSIZE", 10);
    }
}

#[test]
fn deferred_napi_gives_bulks() {
    let (bed, count) = (Testbed::new(2, &config("native", 16_384)), scaled(10_000, 2000));
    defer_napi("eth0", 1);
    send(&bed, STEERED, count);
    balances(&bed, count);
    let pair = bed.stats().cpu_pairs.into_iter().find(|pair| pair.from_cpu == 1).unwrap();
    println!("{pair:?}");
    assert_eq!((pair.to_cpu, pair.enqueued), (0, count));
    assert!(pair.bulk_average > 4.0);
    bed.expect("cpumap_bulks_total cpu=0", pair.bulks);
    bed.expect("cpu_packets_total cpu=1 action=redirect", count);
}

#[test]
fn another_xdp_user_is_not_counted() {
    let bed = Testbed::new(4, &config("native", 2048));
    let mut baseline = Ebpf::load_file(binary("baselines.bpf.o")).unwrap();
    CpuMap::try_from(baseline.map_mut("CPUS").unwrap()).unwrap().set(0, 2048, None, 0).unwrap();
    let mut devices = DevMap::try_from(baseline.map_mut("DEVICES").unwrap()).unwrap();
    devices.set(0, if_nametoindex("eth1").unwrap(), None, 0).unwrap();
    for (name, device) in [("to_first_cpu", "eth2"), ("to_first_device", "eth3")] {
        let program: &mut Xdp = baseline.program_mut(name).unwrap().try_into().unwrap();
        program.load().unwrap();
        program.attach(device, XdpMode::Driver).unwrap();
    }
    // The other programs redirect to the same CPU and the same egress device as xdpd.
    let arrivals = [xdpd_lab::Wire::open("eth2").listening(), bed.peers[1].wire().listening()];
    for (peer, arrivals) in bed.peers[2..].iter().zip(arrivals) {
        peer.wire().repeat(&peer.udp(9).to("192.0.2.1", 9).bytes(), 50);
        (0..50).for_each(|_| drop(arrivals.receive(TIMEOUT).unwrap()));
    }
    send(&bed, STEERED, 7);
    send(&bed, FORWARDED, 9);
    bed.expect("devmap_sent_packets_total", 9);
    bed.expect("cpumap_processed_packets_total", 7);

    run("ip link set eth1 down");
    bed.peers[3].wire().repeat(&bed.peers[3].udp(9).bytes(), 50);
    balances(&bed, 16);
    bed.expect("redirect_errors_total", 0);
}

#[test]
fn a_daemon_in_another_namespace_is_not_counted() {
    let indexes = || ["eth0", "eth1"].map(|name| if_nametoindex(name).unwrap());
    let counts_only = |bed: &Testbed, count| {
        balances(bed, 2 * count);
        for metric in ["cpumap_processed", "devmap_sent", "tx_sent"] {
            bed.expect(&format!("{metric}_packets_total"), count);
        }
    };
    let first = Testbed::new(2, &config("native", 2048));
    let first_indexes = indexes();
    let second = || {
        let second = Testbed::new(2, &config("native", 2048));
        assert_eq!(indexes(), first_indexes);
        for port in [STEERED, FORWARDED, BOUNCED] {
            send(&first, port, 30);
            send(&second, port, 100);
        }
        counts_only(&second, 100);
    };
    thread::scope(|scope| scope.spawn(second).join().unwrap());
    counts_only(&first, 30);
}

#[test]
fn a_missing_tracepoint_costs_only_its_metrics() {
    const TYPES: &str = "/sys/kernel/btf/vmlinux";
    let mut bed = Testbed::stopped(2, &config("native", 2048));
    let (mut types, name) = (fs::read(TYPES).unwrap(), b"btf_trace_xdp_cpumap_kthread\0");
    let position = types.windows(name.len()).position(|window| window == name).unwrap();
    types[position] = b'x';
    bed.override_file(TYPES, types);
    bed.daemon.resume();

    send(&bed, STEERED, FEW);
    balances(&bed, FEW);
    bed.expect("cpumap_processed_packets_total", 0);
    bed.expect("tracepoint_attached tracepoint=xdp_cpumap_kthread", 0);
    bed.expect("tracepoint_attached", 5);
    let warns = |line: &str| line.contains("WARN") && line.contains("xdp_cpumap_kthread");
    assert!(bed.log().lines().any(warns));
}
