//! Filtering, on real traffic.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};

use xdpd_lab::frame::{HOP_BY_HOP, Packet};
use xdpd_lab::{Wire, run, scaled, test_data};

use crate::support::testbed::{MODES, TIMEOUT, Testbed, transfer};

#[test]
fn listed_sources_drop_and_others_reach_a_socket() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut address = || Ipv4Addr::from(random.u32(0x0B00_0000..0x7F00_0000));
    let list: String = match test_data("lists/ipsum.txt") {
        Some(path) => fs::read_to_string(path).unwrap(),
        None => (0..120_000).map(|_| format!("{}\t1\n", address())).collect(),
    };
    let listed: BTreeSet<Ipv4Addr> =
        list.lines().filter_map(|line| line.split('\t').next()?.parse().ok()).collect();
    let next_door = listed.iter().step_by(500).map(|address| Ipv4Addr::from(address.to_bits() ^ 1));
    let others: Vec<Ipv4Addr> = next_door.filter(|address| !listed.contains(address)).collect();

    for mode in MODES {
        let bed = Testbed::new(1, &format!("interfaces.eth0.mode = '{mode}'"));
        bed.lab.write("list", &list);
        bed.ctl("set load block list");
        bed.expect("set_entries set=block", listed.len() as u64);
        let socket = UdpSocket::bind("198.18.0.1:9").unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let from = |&src: &Ipv4Addr| Packet { src: src.into(), ..bed.peers[0].udp(9) }.bytes();
        let (wire, sample) = (bed.wire(), listed.iter().step_by(scaled(1, 50)));

        wire.send(sample.clone().map(from));
        bed.expect("dropped_packets_total interface=eth0 reason=block", sample.len() as u64);
        for other in &others {
            wire.send([from(other)]);
            assert_eq!(socket.recv_from(&mut [0; 64]).unwrap().1.ip(), *other);
        }
        bed.expect("packets_total action=pass", others.len() as u64);
    }
}

/// Sends each packet to eth0, and checks whether it reaches the host's stack.
fn check(config: &str, cases: &[(Packet, bool)]) {
    for mode in MODES {
        let bed = Testbed::new(1, &format!("interfaces.eth0.mode = '{mode}'\n{config}"));
        let (host, mut dropped) = (Wire::open("eth0").listening(), 0);
        for (packet, arrives) in cases {
            bed.send(packet, 1);
            if *arrives {
                assert!(host.receive(TIMEOUT).expect("it was lost").ends_with(&packet.ip()));
            } else {
                dropped += 1;
                bed.expect("packets_total action=drop", dropped);
            }
        }
        assert_eq!(host.drain().len(), 0);
    }
}

#[test]
fn the_first_match_decides() {
    let to = |address, port| Packet::default().to(address, port);
    check(
        "rules = [
            { name = 'dns', dst = '192.0.2.10', dport = 53, action = 'pass' },
            { name = 'rest', dst = '192.0.2.0/24', proto = 'udp', action = 'drop' },
        ]",
        &[
            (to("192.0.2.10", 53), true),
            (to("192.0.2.10", 54), false),
            (to("192.0.2.11", 53), false),
            (to("192.0.3.10", 54), true),
        ],
    );
}

#[test]
fn tags_do_not_hide_a_banned_source() {
    let tags: [&[(u16, u16)]; 3] = [&[], &[(0x8100, 5)], &[(0x88A8, 6), (0x8100, 5)]];
    let cases = tags.map(|tags| {
        let from = |source| Packet { tags: tags.into(), ..Packet::default() }.from(source);
        [(from("203.0.113.9"), false), (from("203.0.113.8"), true)]
    });
    check("sets.block.entries = ['203.0.113.9']", cases.as_flattened());
}

#[test]
fn all_of_ipv6_leaves_ipv4_alone() {
    let from = |source| Packet::default().from(source);
    check(
        "rules = [{ name = 'six', src = '::/0', action = 'drop' }]",
        &[
            (from("2001:db8::2"), false),
            (from("::ffff:192.0.2.1"), false),
            (from("192.0.2.1"), true),
        ],
    );
}

#[test]
fn ports_match_behind_headers_and_never_in_later_fragments() {
    let four = || Packet { dport: 53, ..Packet::default() };
    let six = || four().from("2001:db8::2");
    check(
        "rules = [{ name = 'dns', dport = 53, action = 'drop' }]",
        &[
            (six().with(|packet| packet.extensions = vec![(HOP_BY_HOP, 1)]), false),
            (six().with(|packet| packet.fragment = Some((0, true))), false),
            (six().with(|packet| packet.fragment = Some((3, false))), true),
            (four().with(|packet| packet.fragment = Some((0, true))), false),
            (four().with(|packet| packet.fragment = Some((3, false))), true),
        ],
    );
}

#[test]
fn default_drop_still_finds_its_neighbors() {
    let config = "interfaces.eth0.default = 'drop'
        rules = [{ name = 'web', proto = 'tcp', dport = 80, action = 'pass' }]";
    let bed = Testbed::new(1, config);
    let (peer, listener) = (&bed.peers[0], TcpListener::bind("[::]:80").unwrap());
    peer.enable_ipv6();
    for address in [IpAddr::from(peer.address(1)), peer.address6(1).into()] {
        run("ip neigh flush dev eth0 nud all");
        peer.namespace.run("ip neigh flush dev wire nud all");
        assert!(!peer.namespace.run("ip neigh").contains("lladdr 02"));
        transfer(&peer.namespace, &listener, address, 10_000);
    }
    assert!(!bed.passes(&peer.udp(80)));
}

#[test]
fn an_interface_can_ignore_bans() {
    let bed = Testbed::new(2, "interfaces = { eth0 = {}, eth1.block = false }");
    bed.ctl("block 203.0.113.9");
    for peer in &bed.peers {
        peer.wire().repeat(&peer.udp(9).from("203.0.113.9").bytes(), 5);
    }
    bed.expect("dropped_packets_total interface=eth0 reason=block", 5);
    bed.expect("packets_total interface=eth1 action=pass", 5);
}

#[test]
fn jumbo_frames_count_whole() {
    for mode in MODES {
        let config = format!(
            "rules = [
                {{ name = 'keep', dport = 1, length = 8028, action = 'pass' }},
                {{ name = 'steer', dport = 2, action = 'cpu:one' }},
            ]
            interfaces.eth0 = {{ mode = '{mode}', default = 'drop' }}
            pools.one.cpus = '1'"
        );
        let mut bed = Testbed::stopped(1, &config);
        run("ip link set eth0 mtu 9000");
        bed.peers[0].namespace.run("ip link set wire mtu 9000");
        bed.daemon.resume();
        let host = Wire::open("eth0").listening();
        for (port, action) in [(1, "pass"), (2, "redirect"), (3, "drop")] {
            let packet = bed.peers[0].udp(port).with(|packet| packet.payload = vec![7; 8000]);
            bed.send(&packet, 1);
            bed.expect(&format!("bytes_total action={action}"), 8042);
            if action != "drop" {
                assert!(host.receive(TIMEOUT) == Some(packet.bytes()), "{mode} {action}");
            }
        }
        bed.expect("rule_bytes_total rule=keep", 8042);
    }
}
