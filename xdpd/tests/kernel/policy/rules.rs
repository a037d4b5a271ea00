//! Rules as an operator writes them: each field, their order, their warnings and their expiry.

use std::time::{Duration, Instant};

use xdpd_lab::frame::{ACK, ICMP, Packet, SYN, TCP};
use xdpd_lab::{Daemon, Lab, eventually, pin_to_cpu};

use crate::support::testbed::Testbed;

/// A rule's keys, and a change that makes the default packet match them.
type Case = (&'static [(&'static str, &'static str)], fn(&mut Packet));

const FIELDS: [Case; 16] = [
    (&[("src", "10.0.0.3-10.0.0.9")], |packet| packet.src = [10, 0, 0, 9].into()),
    (&[("dst", "10.1.0.0/16")], |packet| packet.dst = [10, 1, 2, 3].into()),
    (&[("proto", "gre")], |packet| packet.proto = 47),
    (&[("sport", "1-1023")], |packet| packet.sport = 1023),
    (&[("dport", "80,443")], |packet| packet.dport = 443),
    (&[("tcp_flags", "syn,!ack")], |packet| (packet.proto, packet.flags) = (TCP, SYN)),
    (&[("proto", "icmp"), ("icmp_type", "8")], |packet| (packet.proto, packet.flags) = (ICMP, 8)),
    (&[("proto", "icmp"), ("icmp_code", "3-4")], |packet| {
        (packet.proto, packet.icmp_code) = (ICMP, 4)
    }),
    (&[("tcp_window", "0")], |packet| (packet.proto, packet.flags, packet.window) = (TCP, ACK, 0)),
    (&[("dscp", "46")], |packet| packet.traffic_class = 46 << 2 | 1),
    (&[("length", "0-35")], |packet| packet.payload.clear()),
    (&[("hop_limit", "0-1")], |packet| packet.hop_limit = 1),
    (&[("vlan", "100")], |packet| packet.tags = vec![(0x88A8, 100), (0x8100, 7)]),
    (&[("ether_type", "ipv6")], |packet| *packet = packet.clone().from("2001:db8::2")),
    (&[("src_mac", "02:00:00:00:00:0a")], |packet| packet.src_mac[5] = 10),
    (&[("dst_mac", "02:00:00:00:00:0b")], |packet| packet.dst_mac[5] = 11),
];

fn each_field_matches_its_packet(bed: &Testbed) {
    for (_, change) in FIELDS {
        assert!(!bed.passes(&Packet::default().with(change)));
    }
    assert!(!bed.passes(&Packet::default().with(|packet| packet.fragment = Some((1, false)))));
    assert!(bed.passes(&Packet::default()));
    assert!(
        bed.passes(
            &Packet::default().with(|packet| (packet.proto, packet.flags) = (TCP, SYN | ACK))
        )
    );
    let counts: Vec<u64> = bed.stats().rules.iter().map(|rule| rule.packets).collect();
    assert_eq!(counts, [1; FIELDS.len() + 1]);
}

#[test]
fn each_field_by_file() {
    let mut config = String::from("[interfaces.eth0]\n");
    for (number, (keys, _)) in FIELDS.iter().enumerate() {
        config += &format!("[[rules]]\nname = 'r{number}'\naction = 'drop'\n");
        config.extend(keys.iter().map(|(key, value)| format!("{key} = '{value}'\n")));
    }
    config += "[[rules]]\nname = 'pieces'\naction = 'drop'\nfragment = true";
    each_field_matches_its_packet(&Testbed::new(1, &config));
}

#[test]
fn each_field_by_command() {
    let bed = Testbed::new(1, "");
    for (number, (keys, _)) in FIELDS.iter().enumerate() {
        let mut line = format!("rule add r{number} --action drop");
        line.extend(
            keys.iter().map(|(key, value)| format!(" --{} {value}", key.replace('_', "-"))),
        );
        bed.ctl(&line);
    }
    bed.ctl("rule add pieces --action drop --fragment");
    bed.ctl("attach eth0");
    each_field_matches_its_packet(&bed);
}

#[test]
fn interfaces_and_queues() {
    let lab = Lab::enter();
    let peers = [lab.peer(0), lab.peer(1)];
    xdpd_lab::run("ip link del eth1");
    peers[1].plug_in("numrxqueues 2 numtxqueues 2");
    let daemon = Daemon::start(&lab, "interfaces = { eth0 = {}, eth1 = {} }");
    daemon.ctl("rule add second --rx-queue 1 --action drop");
    daemon.ctl("rule add first --interfaces eth1 --rx-queue 0 --action drop");
    pin_to_cpu(0);
    for peer in &peers {
        // A veth picks the queue by a hash of the flow.
        peer.wire().send((0..100).map(|port| peer.udp(port).to("192.0.2.1", port).bytes()));
    }
    daemon.expect("packets_total interface=eth0 action=pass", 100);
    daemon.expect("packets_total interface=eth1 action=drop", 100);
    assert!(daemon.stats().rules.iter().all(|rule| rule.packets > 15));
}

#[test]
fn order_and_warnings() {
    let config = "interfaces.eth0 = {}\nrules = [{ name = 'filed', dport = 9, action = 'drop' }]";
    let bed = Testbed::new(1, config);
    bed.ctl("rule add open --proto udp --action pass")
        .ends(0, &["past the file's drop rule filed"]);
    bed.ctl("rule add late --proto udp --dport 9 --action drop")
        .ends(0, &["late is hidden", "open"]);
    assert!(bed.passes(&Packet::default()));
    let ran = bed.ctl("rule add early --proto udp --sport 40000 --action drop --before open");
    assert_eq!(ran.stderr, "");
    assert!(!bed.passes(&Packet::default()));

    let listing = bed.ctl("rule list").stdout;
    let names = listing.lines().skip(1).map(|line| line.split(' ').next().unwrap());
    assert_eq!(names.collect::<Vec<_>>(), ["early", "open", "late", "filed"]);
    bed.try_ctl("rule add lost --action drop --before nobody").ends(1, &["nobody"]);
    bed.try_ctl("rule add filed --action pass").ends(1, &["xdpd.toml"]);
    bed.try_ctl("rule del filed").ends(1, &["xdpd.toml"]);

    let hidden = "rules = [
        { name = 'wide', src = '10.0.0.0/8', action = 'drop' },
        { name = 'narrow', src = '10.1.0.0/16', dport = 22, action = 'pass' },
    ]";
    bed.reload(hidden).ends(0, &["narrow is hidden", "wide"]);
}

#[test]
fn a_rule_expires() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    bed.ctl("rule add lasting --dport 7 --action drop --ttl 1h");
    assert_eq!(bed.json("rule add lasting --dport 7 --action drop --ttl 1")["changed"], false);
    let start = Instant::now();
    bed.ctl("rule add brief --dport 9 --action drop --ttl 1");
    eventually("the rule is gone", || bed.stats().rules.len() == 1);
    assert!(start.elapsed() > Duration::from_millis(990));
    assert!(bed.passes(&Packet::default()));
    assert!(!bed.passes(&Packet { dport: 7, ..Packet::default() }));
}
