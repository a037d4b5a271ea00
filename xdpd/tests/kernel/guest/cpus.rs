//! Pools on four CPUs, with CPUs that are added, removed and taken offline.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use xdpd_lab::eventually;
use xdpd_lab::frame::Packet;

use crate::support::fates::cpus;
use crate::support::testbed::Testbed;

fn flows(count: u16) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(|sport| Packet { sport, ..Packet::default().to("192.0.2.1", 9) }.bytes())
}

fn rig(list: &str) -> Testbed {
    Testbed::new(
        1,
        &format!(
            "interfaces.eth0.default = 'cpu:pool'\npools.pool = {{ cpus = '{list}', queue_size = 16384 }}"
        ),
    )
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn an_adaptive_pool_keeps_order_with_two_cpus_receiving() {
    crate::steering::adaptive::balances_in_order([2, 3]);
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn one_more_cpu_takes_its_share_and_no_packet_is_lost() {
    let bed = rig("0,2-3");
    let before = cpus(&bed, flows(2000));
    assert!(!before.contains(&1));
    let (wire, stop) = (bed.wire(), AtomicBool::new(false));
    let sent = thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let mut sent = 0;
            while sent < 100_000 && !stop.load(SeqCst) {
                wire.send(flows(20));
                sent += 20;
                thread::sleep(Duration::from_millis(10));
            }
            sent
        });
        for list in ["0-3", "1,3", "0-3"] {
            bed.ctl(&format!("pool set pool --cpus {list}"));
        }
        stop.store(true, SeqCst);
        sender.join().unwrap()
    });
    bed.expect("cpumap_processed_packets_total", sent as u64);
    let moved =
        before.iter().zip(cpus(&bed, flows(2000))).filter(|(before, now)| *before != now).count();
    assert!((400..640).contains(&moved), "{moved} of 2000 flows moved");
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn an_offline_cpu_is_taken_out_and_put_back() {
    let bed = rig("1,3");
    let (before, active) =
        (cpus(&bed, flows(200)), || bed.json("pool list")["pools"][0]["active_cpus"].to_string());
    let switch = |state| fs::write("/sys/devices/system/cpu/cpu3/online", state).unwrap();
    switch("0");
    eventually("CPU 3 is out", || active() == "[1]");
    bed.wire().send(flows(200));
    let (status, refusal) = (bed.ctl("status"), bed.try_ctl("pool set other --cpus 3"));
    switch("1");
    bed.expect("cpumap_processed_packets_total cpu=1", 200);
    assert!(status.stdout.contains("CPU 3 is not online"));
    refusal.ends(1, &["CPU 3"]);
    eventually("CPU 3 is back", || active() == "[1,3]");
    assert_eq!(cpus(&bed, flows(200)), before);
}

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn the_examples_for_four_cpus_steer_as_they_say() {
    use xdpd_lab::frame::{ICMP, SYN, TCP};
    let tcp = |dport| Packet { proto: TCP, dport, flags: SYN, ..Packet::default() }.bytes();
    let (udp, icmp) =
        (Packet::default().bytes(), Packet { proto: ICMP, flags: 8, ..Packet::default() }.bytes());
    let bed = Testbed::new(1, "");
    crate::policy::examples::load(
        &bed,
        include_str!("../../../../deploy/examples/by-protocol.toml"),
    );
    assert_eq!(cpus(&bed, [tcp(80), udp.clone(), icmp.clone()]), [1, 2, 3]);

    crate::policy::examples::load(
        &bed,
        include_str!("../../../../deploy/examples/by-protocol-with-drop.toml"),
    );
    assert_eq!(
        cpus(&bed, [tcp(9), Packet::default().to("192.0.2.1", 10).bytes(), icmp]),
        [1, 2, 3]
    );
    bed.wire().repeat(&udp, 10);
    bed.expect("dropped_packets_total reason=rule", 10);

    crate::policy::examples::load(
        &bed,
        include_str!("../../../../deploy/examples/reserved-ssh.toml"),
    );
    assert_eq!(cpus(&bed, [tcp(22)]), [1]);
    assert!(cpus(&bed, flows(200).chain([tcp(80)])).iter().all(|cpu| [2, 3].contains(cpu)));
}
