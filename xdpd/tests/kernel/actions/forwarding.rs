//! The actions that send a frame out: forward and tx.

use std::collections::BTreeSet;
use std::net::TcpListener;

use xdpd_lab::frame::Packet;
use xdpd_lab::scaled;

use crate::support::testbed::{MODES, TIMEOUT, Testbed, transfer};

#[test]
fn tcp_works_through_a_bump_in_the_wire() {
    for mode in MODES {
        let config = format!(
            "interfaces.eth0 = {{ mode = '{mode}', default = 'forward:right', promiscuous = true }}
            interfaces.eth1 = {{ mode = '{mode}', default = 'forward:left', promiscuous = true }}
            forwards = {{ left.devices = ['eth0'], right.devices = ['eth1'] }}"
        );
        let bed = Testbed::new(2, &config);
        let (client, server) = (&bed.peers[0], &bed.peers[1].namespace);
        server.run("ip address add 198.18.0.3/24 dev wire");
        let listener = server.inside(|| TcpListener::bind("0.0.0.0:80").unwrap());
        transfer(&client.namespace, &listener, client.address(3).into(), scaled(4 << 20, 200_000));
        assert!(bed.metrics().sum("redirects_total interface=eth0 target=forward") > 100);
        bed.expect("packets_total action=pass", 0);
        bed.expect_balance();
    }
}

#[also_on(arm64)]
#[test]
fn each_flow_keeps_one_device_and_its_bytes() {
    let config = "interfaces.eth0.default = 'forward:out'\nforwards.out.devices = ['eth1', 'eth2']";
    let bed = Testbed::new(3, config);
    let exits = [1, 2].map(|number| bed.peers[number].wire().listening());
    let flow = |sport| Packet { sport, ..Packet::default() }.bytes();
    let frames: BTreeSet<Vec<u8>> = (0..100).map(flow).collect();
    bed.wire().send(frames.iter().chain(&frames));
    bed.expect("devmap_sent_packets_total", 200);

    let [first, second] = [0, 1].map(|exit| {
        let sent = bed.metrics().sum(&format!("devmap_sent_packets_total egress=eth{}", exit + 1));
        (0..sent).map(|_| exits[exit].receive(TIMEOUT).unwrap()).collect::<BTreeSet<_>>()
    });
    assert!(first.is_disjoint(&second) && first.len() > 15 && second.len() > 15);
    assert_eq!(&first | &second, frames);
}

#[test]
fn a_forward_without_devices_drops() {
    let bed =
        Testbed::new(1, "interfaces.eth0.default = 'forward:out'\nforwards.out.devices = ['eth9']");
    bed.send(&Packet::default(), 20);
    bed.expect("dropped_packets_total interface=eth0 reason=no_target", 20);
    bed.expect("redirect_fallbacks_total interface=eth0 target=forward", 20);
    bed.expect("packets_total action=redirect", 0);
}

#[also_on(arm64)]
#[test]
fn tx_sends_back_with_macs_swapped() {
    for mode in MODES {
        let bed =
            Testbed::new(1, &format!("interfaces.eth0 = {{ mode = '{mode}', default = 'tx' }}"));
        let (wire, packet) = (bed.wire().listening(), bed.peers[0].udp(9));
        wire.repeat(&packet.bytes(), 20);
        let swapped = Packet { src_mac: packet.dst_mac, dst_mac: packet.src_mac, ..packet };
        (0..20).for_each(|_| assert_eq!(wire.receive(TIMEOUT), Some(swapped.bytes())));
        bed.expect("packets_total action=tx", 20);
        bed.expect("tx_sent_packets_total interface=eth0", if mode == "native" { 20 } else { 0 });
    }
}

#[test]
fn a_failed_tx_is_counted() {
    let bed = Testbed::new(1, "interfaces.eth0.default = 'tx'");
    bed.peers[0].namespace.run("ethtool -K wire gro off");
    bed.send(&Packet::default(), 20);
    bed.expect("tx_dropped_packets_total interface=eth0", 20);
    bed.expect("transmit_errors_total target=tx errno=ENXIO", 20);
}
