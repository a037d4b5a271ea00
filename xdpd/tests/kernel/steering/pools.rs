//! Pools of CPUs.

use std::net::{Ipv4Addr, TcpListener};

use xdpd_lab::frame::Packet;
use xdpd_lab::{Wire, eventually, pin_to_cpu, scaled};

use crate::support::testbed::{MODES, TIMEOUT, Testbed, transfer};

fn config(mode: &str, balance: &str) -> String {
    format!(
        "interfaces.eth0 = {{ mode = '{mode}', default = 'cpu:both' }}
        pools.both = {{ cpus = '0-1', queue_size = 16384, balance = '{balance}' }}"
    )
}

/// How many of the packets go to CPU 1.
fn to_second_cpu(bed: &Testbed, packets: impl Iterator<Item = Packet>) -> u64 {
    const QUEUED: &str = "cpumap_enqueued_packets_total";
    let (before, frames) =
        (bed.metrics(), packets.map(|packet| packet.bytes()).collect::<Vec<_>>());
    bed.wire().send(&frames);
    bed.expect(QUEUED, before.sum(QUEUED) + frames.len() as u64);
    let second = format!("{QUEUED} cpu=1");
    bed.metrics().sum(&second) - before.sum(&second)
}

/// Ten flows of 1, 2, 4... packets. Bit N of a CPU's packet count then shows whether flow N went to
/// that CPU.
fn weighted(flow: impl Fn(u16) -> Packet) -> impl Iterator<Item = Packet> {
    (0..10).flat_map(move |number| std::iter::repeat_n(flow(number), 1 << number))
}

fn stray() -> Packet {
    Packet::default().to("192.0.2.1", 9)
}

#[test]
fn tcp_works_through_a_pool() {
    for mode in MODES {
        let bed = Testbed::new(1, &config(mode, "flow"));
        let (peer, listener) = (&bed.peers[0], TcpListener::bind("0.0.0.0:80").unwrap());
        transfer(&peer.namespace, &listener, peer.address(1).into(), scaled(4 << 20, 200_000));
        assert!(bed.metrics().sum("cpumap_processed_packets_total") > 100);
        bed.expect("packets_total action=pass", 0);
        bed.expect_balance();
    }
}

#[test]
fn flows_spread_and_keep_their_cpu_both_ways() {
    let bed = Testbed::new(1, &config("native", "flow"));
    for base in [stray(), stray().from("2001:db8::2")] {
        let flow = |sport| Packet { sport, ..base.clone() };
        let spread = to_second_cpu(&bed, (0..1000).map(flow));
        assert!((400..600).contains(&spread), "{spread}");

        let reply = |dport| Packet { src: base.dst, dst: base.src, sport: 9, dport, ..stray() };
        assert_eq!(to_second_cpu(&bed, weighted(flow)), to_second_cpu(&bed, weighted(reply)));
        let piece = |n| Packet { fragment: Some((n % 2, true)), ..flow(n) };
        assert!([0, 100].contains(&to_second_cpu(&bed, (0..100).map(piece))));
    }
}

#[test]
fn sources_spread_and_keep_their_cpu() {
    let bed = Testbed::new(1, &config("native", "src"));
    let source = |number: u16| Packet {
        src: Ipv4Addr::from(0x0A00_0000 + u32::from(number)).into(),
        ..stray()
    };
    let spread = to_second_cpu(&bed, (0..1000).map(source));
    assert!((400..600).contains(&spread), "{spread}");
    let elsewhere = |number| source(number).to("192.0.2.77", number);
    assert_eq!(to_second_cpu(&bed, weighted(source)), to_second_cpu(&bed, weighted(elsewhere)));
}

#[test]
fn round_robin_takes_turns() {
    let bed = Testbed::new(1, &config("native", "round-robin"));
    pin_to_cpu(0);
    assert_eq!(to_second_cpu(&bed, std::iter::repeat_n(stray(), 1000)), 500);
}

#[test]
fn a_pool_without_cpus_passes() {
    let bed = Testbed::new(1, "interfaces.eth0.default = 'cpu:one'\npools.one.cpus = '1'");
    let host = Wire::open("eth0").listening();
    bed.override_file("/sys/devices/system/cpu/online", "0\n");
    eventually("CPU 1 seems gone", || {
        bed.json("pool list")["pools"][0]["active_cpus"][0].is_null()
    });
    bed.send(&stray(), 1);
    assert_eq!(host.receive(TIMEOUT), Some(stray().bytes()));
    bed.expect("redirect_fallbacks_total interface=eth0 target=cpu", 1);
    bed.expect("packets_total action=pass", 1);
}
