//! Adaptive pools balance the load between CPUs without reordering any flow.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use xdpd_lab::frame::Packet;
use xdpd_lab::{Wire, eventually, pin_to_cpu, scaled};

use crate::support::fates::cpus;
use crate::support::testbed::Testbed;

/// The flows are split into this many groups, which send in turn. They have to pause as real flows
/// do, since the daemon moves a hash bucket only while it is idle.
const TURNS: usize = 8;
const FLOWS: usize = 2000;
const NUMBER_AT: usize = 42;

fn frame(flow: u16, number: u32) -> Vec<u8> {
    let payload = number.to_be_bytes().repeat(5);
    Packet { sport: flow, payload, ..Packet::default().to("192.0.2.1", 9) }.bytes()
}

/// Chooses flows so that nine in ten currently go to the CPU `hot`. Returns each flow with its CPU.
fn skewed(bed: &Testbed, first: u16, hot: u32) -> Vec<(u16, u32)> {
    let candidates = first..first + 12_000;
    let placed = candidates.clone().zip(cpus(bed, candidates.map(|flow| frame(flow, 0))));
    let (heavy, light): (Vec<_>, Vec<_>) = placed.partition(|&(_, cpu)| cpu == hot);
    let mut flows = [&heavy[..FLOWS * 9 / 10], &light[..FLOWS / 10]].concat();
    fastrand::Rng::with_seed(1).shuffle(&mut flows);
    flows
}

/// Sends numbered packets from two CPUs until `is_done`. Each flow is always sent from the same
/// CPU.
fn send(bed: &Testbed, flows: &[(u16, u32)], mut is_done: impl FnMut() -> bool) {
    let (stop, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for (cpu, own) in flows.chunks(flows.len() / 2).enumerate() {
            let (wire, stop) = (bed.peers[cpu].wire(), &stop);
            scope.spawn(move || {
                pin_to_cpu(cpu);
                for (turn, group) in (1..).zip(own.chunks(own.len() / TURNS).cycle()) {
                    wire.send((0..3).flat_map(|at| {
                        group.iter().map(move |&(flow, _)| frame(flow, turn * 3 + at))
                    }));
                    thread::sleep(Duration::from_millis(scaled(15, 100)));
                    if stop.load(SeqCst) || start.elapsed() > Duration::from_secs(scaled(60, 400)) {
                        return;
                    }
                }
            });
        }
        while !is_done() && start.elapsed() < Duration::from_secs(scaled(60, 400)) {}
        stop.store(true, SeqCst);
    });
}

/// Returns how many packets arrived, and how many of those were out of order within their flow.
fn receive(wire: &Wire, is_over: &AtomicBool) -> (u64, u64) {
    let (mut last, mut total, mut late) = (HashMap::new(), 0, 0);
    loop {
        let Some(frame) = wire.receive(Duration::from_millis(200)) else {
            if is_over.load(SeqCst) {
                return (total, late);
            }
            continue;
        };
        let number = u32::from_be_bytes(frame[NUMBER_AT..][..4].try_into().unwrap());
        late += u64::from(
            last.insert([frame[34], frame[35]], number).is_some_and(|before| before >= number),
        );
        total += 1;
    }
}

/// Runs the test with a pool of these two CPUs. The packets are received on CPUs 0 and 1.
pub fn balances_in_order(pool: [u32; 2]) {
    let config = format!(
        "interfaces = {{ eth0.default = 'cpu:both', eth1.default = 'cpu:both' }}
        pools.both = {{ cpus = {pool:?}, queue_size = 64, balance = 'adaptive', wake_rate = 1 }}"
    );
    let bed = Testbed::new(2, &config);
    let (taps, is_over) =
        (["eth0", "eth1"].map(|device| Wire::open(device).listening()), AtomicBool::new(false));
    let offered = |cpu: u32| {
        let metrics = bed.metrics();
        ["enqueued", "dropped"]
            .map(|fate| metrics.sum(&format!("cpumap_{fate}_packets_total cpu={cpu}")))
            .iter()
            .sum::<u64>()
    };
    let (mut moved, mut splits) = (0, Vec::new());
    let (received, late) = thread::scope(|scope| {
        let receivers = taps.each_ref().map(|tap| scope.spawn(|| receive(tap, &is_over)));
        let phases = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            // Each phase moves about 500 hash buckets.
            for phase in 0..3 {
                let flows = skewed(&bed, phase * 20_000, pool[usize::from(phase % 2)]);
                let mut split = 1.0;
                send(&bed, &flows, || {
                    let before = pool.map(offered);
                    thread::sleep(Duration::from_millis(scaled(600, 6000)));
                    let [first, second] = [0, 1].map(|at| (offered(pool[at]) - before[at]) as f64);
                    split = first.max(second) / (first + second);
                    split <= 0.6
                });
                splits.push(split);
                let now = cpus(&bed, flows.iter().map(|&(flow, _)| frame(flow, 0)));
                moved += flows.iter().zip(now).filter(|((_, before), now)| before != now).count();
            }
        }));
        is_over.store(true, SeqCst);
        phases.unwrap();
        receivers
            .map(|receiver| receiver.join().unwrap())
            .iter()
            .fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1))
    });
    let metrics = bed.metrics();
    let (moves, dropped) =
        (metrics.sum("pool_moves_total"), metrics.sum("cpumap_dropped_packets_total"));
    println!(
        "{moves} moves, {moved} flows moved, {received} received, {dropped} dropped, {late} late, splits {splits:.2?}"
    );
    assert_eq!(late, 0);
    assert!(moves >= 1000 && moved >= 1000 && dropped > 0);
    assert!(splits.iter().all(|&split| split <= 0.6));
    assert_eq!(received, metrics.sum("cpumap_enqueued_packets_total"));
    assert_eq!(metrics.sum("pool_cpu_buckets"), 4096);
}

mod host {
    #[needs(idle_cpus)]
    #[test]
    fn a_skewed_load_is_evened_out_in_order() {
        super::balances_in_order([0, 1]);
    }
}

#[needs(idle_cpus)]
#[test]
fn an_idle_pool_shrinks_and_its_assignment_outlives_the_daemon() {
    let config =
        "interfaces.eth0.default = 'cpu:both'\npools.both = { cpus = '0-1', balance = 'adaptive' }";
    let mut bed = Testbed::new(1, config);
    eventually("CPU 1 rests", || bed.metrics().sum("pool_cpu_buckets cpu=0") == 4096);
    bed.expect("pool_moves_total", 2048);
    bed.daemon.kill();
    bed.wire().send((0..200).map(|flow| frame(flow, 0)));
    bed.daemon.resume();
    bed.expect("cpumap_enqueued_packets_total cpu=0", 200);
    bed.expect("pool_moves_total", 2048);

    bed.ctl("pool set both --cpus 1");
    assert_eq!(cpus(&bed, (0..100).map(|flow| frame(flow, 0))), [1; 100]);
}
