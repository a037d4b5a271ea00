//! Sends the same packets through the kernel's forwarding and through the action `route`, and
//! compares what comes out.

use std::iter::from_fn;
use std::time::Duration;

use itertools::Itertools;
use xdpd_lab::frame::*;
use xdpd_lab::{Wire, pin_to_cpu, run, scaled};

use super::{is_routed_in_xdp, policy, router, sysctl};
use crate::support::testbed::{MODES, Testbed};

/// Source addresses: behind the ingress device, behind other devices, the router's own, and
/// special-purpose.
const SOURCES: [&str; 20] = [
    "198.18.0.2",
    "198.18.0.2",
    "198.18.0.2",
    "10.0.0.1",
    "198.18.2.9",
    "10.1.0.1",
    "203.0.113.1",
    "198.18.0.1",
    "198.18.1.1",
    "198.18.0.255",
    "10.9.0.1",
    "0.0.0.0",
    "224.0.0.5",
    "240.0.0.1",
    "2001:db8::2",
    "2001:db8::2",
    "2001:db8::1",
    "fe80::2",
    "::",
    "ff02::1",
];
const DESTINATIONS: [[&str; 14]; 2] = [
    [
        "10.1.0.1",
        "10.1.0.2",
        "10.1.0.3",
        "10.1.0.4",
        "10.2.0.1",
        "10.0.0.2",
        "10.3.0.1",
        "192.0.2.1",
        "0.0.0.0",
        "224.0.0.5",
        "255.255.255.255",
        "198.18.1.255",
        "127.0.0.1",
        "240.0.0.1",
    ],
    [
        "2001:db8:a::1",
        "2001:db8:a::2",
        "2001:db8:a::3",
        "2001:db8:a::4",
        "2001:db8:b::1",
        "2001:db8:c::1",
        "fd00::1",
        "2001:db8:1::1",
        "2001:db8:1::",
        "fe80::9",
        "ff0e::1",
        "::1",
        "::",
        "::ffff:10.1.0.1",
    ],
];
/// Host 9 on each link is a gateway that never answers, so only the router sends anything.
const ROUTES: [&str; 10] = [
    "route add 10.0.0.0/16 via 198.18.0.9",
    "route add 10.1.0.0/16 via 198.18.1.9",
    "route add 10.2.0.0/16 via 198.18.2.9",
    "route add blackhole 10.3.0.0/16",
    "route add local 10.9.0.0/16 dev lo",
    "route add default via 198.18.1.9 mtu 1000",
    "route add default via 198.18.2.9 table 7",
    "rule add ipproto 17 dport 7 table 7",
    "-6 route add default via 2001:db8:1::9 mtu 1280",
    "-6 route add 2001:db8:b::/48 via 2001:db8:2::9",
];
const SETTINGS: [&[(&str, u32)]; 5] = [
    &[],
    &[("ipv4/conf/eth0/rp_filter", 1)],
    &[("ipv4/conf/all/rp_filter", 2)],
    &[("ipv6/conf/all/forwarding", 0), ("ipv6/conf/eth0/forwarding", 1)],
    &[
        ("ipv6/conf/all/forwarding", 1),
        ("ipv6/conf/eth0/disable_ipv6", 1),
        ("ipv4/conf/eth0/forwarding", 0),
    ],
];

fn frame(number: u16, base: &Packet, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut packet = base.clone().from(random.choice(SOURCES).unwrap());
    let destination = random.choice(DESTINATIONS[usize::from(packet.src.is_ipv6())]).unwrap();
    packet = packet.to(destination, random.u16(7..11));
    (packet.sport, packet.traffic_class) = (number, random.u8(..));
    packet.payload = [b"carried".as_slice(), &number.to_be_bytes()].concat().repeat(3);
    match random.u8(..24) {
        0 => packet.hop_limit = random.u8(..3),
        1 => packet.options = 1,
        2 => {
            packet.extensions = vec![(random.choice([HOP_BY_HOP, DESTINATION_OPTIONS]).unwrap(), 1)]
        }
        3 | 4 => packet.fragment = Some((random.u16(..2), true)),
        5 => packet.payload = packet.payload.repeat(random.usize(34..54)),
        6 => packet.tags = vec![(0x8100, random.u16(..2))],
        7 => packet.dst_mac = random.choice([[0xFF; 6], [2, 9, 9, 9, 9, 9]]).unwrap(),
        8..12 => packet.proto = random.choice([TCP, SCTP, 253]).unwrap(),
        _ => {}
    }
    let mut frame = packet.bytes();
    match random.u8(..12) {
        // In IPv4, this corrupts the header checksum.
        0 => frame[24] ^= 0x40,
        1 => frame.extend([0xEE; 5]),
        _ => {}
    }
    frame
}

/// Sends the frames, and returns what leaves, with each frame's device number. The router's own
/// ICMP messages are left out, because they are rate-limited and so differ between runs.
fn forwarded(bed: &Testbed, wires: &[Wire], frames: &[Vec<u8>]) -> Vec<(usize, Vec<u8>)> {
    // Send small batches, so that no veth ring overflows.
    frames.chunks(64).for_each(|some| bed.wire().send(some));
    let is_carried = |frame: &Vec<u8>| match frame[12..14] {
        [0x08, 0x00] => frame[23] != ICMP,
        [0x86, 0xDD] => frame[20] != ICMPV6 && frame.windows(7).any(|window| window == b"carried"),
        _ => false,
    };
    let timeout = Duration::from_millis(scaled(50, 500));
    let arrivals = wires.iter().enumerate().flat_map(|(device, wire)| {
        from_fn(move || wire.receive(timeout)).filter(is_carried).map(move |frame| (device, frame))
    });
    arrivals.sorted().collect()
}

#[track_caller]
fn assert_same(by_route: &[(usize, Vec<u8>)], by_kernel: &[(usize, Vec<u8>)], case: &str) {
    let only_in = |these: &[_], those: &[_]| {
        these.iter().find(|frame| those.binary_search(*frame).is_err()).cloned()
    };
    let (extra, missing) = (only_in(by_route, by_kernel), only_in(by_kernel, by_route));
    assert!(by_route == by_kernel, "{case}: extra {extra:02x?}, missing {missing:02x?}");
}

#[test]
fn route_forwards_what_the_kernel_does_and_nothing_else() {
    for mode in MODES {
        let bed = router(mode);
        for (number, peer) in bed.peers.iter().enumerate() {
            peer.enable_ipv6();
            for gateway in [peer.address(9).to_string(), peer.address6(9).to_string()] {
                run(&format!(
                    "ip neigh replace {gateway} lladdr 02:00:00:00:0{number}:09 dev eth{number} nud permanent"
                ));
            }
        }
        ROUTES.iter().for_each(|line| drop(run(&format!("ip {line}"))));
        let wires = bed.peers.iter().map(|peer| peer.wire().listening()).collect_vec();
        let (base, mut random) = (bed.peers[0].udp(9), fastrand::Rng::with_seed(1));
        let frames =
            (0..scaled(3000, 700)).map(|number| frame(number, &base, &mut random)).collect_vec();
        pin_to_cpu(0);

        let mut counts = Vec::new();
        for settings in SETTINGS {
            settings.iter().for_each(|&(name, value)| sysctl(name, value));
            let redirects = || bed.metrics().sum("redirects_total interface=eth0 target=route");
            let before = redirects();
            let [by_kernel, by_route] = ["pass", "route"].map(|action| {
                bed.reload(&policy(mode, action));
                forwarded(&bed, &wires, &frames)
            });
            assert_same(&by_route, &by_kernel, &format!("{mode} {settings:?}"));
            counts.push((by_kernel.len() as u64, redirects() - before));
        }
        println!("{mode}: forwarded, and of those in XDP: {counts:?}");
        let [open, strict, loose, without_ipv6, closed] = counts[..] else { unreachable!() };
        assert!(
            open.0 > strict.0 && loose.0 > strict.0 && loose.0 > without_ipv6.0 && closed.0 == 0
        );
        assert!(
            !is_routed_in_xdp(mode)
                || open.1 > open.0 / 4 && open.1 > strict.1 && loose.1 > strict.1
        );
        bed.expect_balance();
    }
}

/// Adds VLAN devices to each port, and sends tagged and untagged frames to hosts behind all of them.
#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn route_forwards_to_and_from_vlans_as_the_kernel_does() {
    const VLANS: [(usize, u16, &str); 5] = [
        (0, 5, ""),
        (0, 6, "protocol 802.1ad"),
        (1, 5, ""),
        (1, 7, "egress-qos-map 0:3"),
        (2, 8, ""),
    ];
    for mode in MODES {
        let bed = router(mode);
        bed.peers.iter().for_each(|peer| peer.enable_ipv6());
        // A packet socket does not show the tag, so each VLAN gets one of its own.
        let mut wires = bed.peers.iter().map(|peer| peer.wire().listening()).collect_vec();
        for (number, (port, id, options)) in VLANS.into_iter().enumerate() {
            let device = format!("vlan{number}");
            run(&format!(
                "ip link add link eth{port} name {device} up type vlan id {id} {options}"
            ));
            wires.push(bed.peers[port].namespace.inside(|| {
                run(&format!("ip link add link wire name {device} up type vlan id {id} {options}"));
                Wire::open(&device).listening()
            }));
            sysctl(&format!("ipv6/conf/{device}/disable_ipv6"), 0);
            for (own, host) in [
                (format!("10.5.{number}.1/24"), format!("10.5.{number}.9")),
                (format!("2001:db8:5:{number}::1/64"), format!("2001:db8:5:{number}::9")),
            ] {
                run(&format!("ip address add {own} dev {device}"));
                run(&format!(
                    "ip neigh replace {host} lladdr 02:00:00:05:0{number}:09 dev {device} nud permanent"
                ));
            }
        }
        run("ip link set vlan2 mtu 1300 address 02:00:00:05:02:01");
        run("ip neigh replace 10.5.2.9 lladdr 02:00:00:05:02:09 dev vlan2 nud permanent");
        run("ip neigh replace 2001:db8:5:2::9 lladdr 02:00:00:05:02:09 dev vlan2 nud permanent");
        run("ip neigh replace 198.18.1.9 lladdr 02:00:00:00:01:09 dev eth1 nud permanent");
        let random = &mut fastrand::Rng::with_seed(1);
        let frame = |number: u16| {
            let (from, to) = (random.usize(..3), random.usize(..VLANS.len()));
            let mut packet = match random.u8(..5) {
                0 => bed.peers[0].udp(9).from(&format!("10.5.{from}.9")).to("198.18.1.9", 9),
                1 | 2 => bed.peers[0]
                    .udp(9)
                    .from(&format!("10.5.{from}.9"))
                    .to(&format!("10.5.{to}.9"), 9),
                _ => bed.peers[0]
                    .udp(9)
                    .from(&format!("2001:db8:5:{from}::9"))
                    .to(&format!("2001:db8:5:{to}::9"), 9),
            };
            let (single, service) = (0x8100, 0x88A8);
            let tags: [&[_]; 8] = [
                &[],
                &[(single, 5)],
                &[(single, 5)],
                &[(single, 0xA005)],
                &[(service, 6)],
                &[(single, 6)],
                &[(single, 9)],
                &[(single, 5); 2],
            ];
            (packet.sport, packet.tags) = (number, random.choice(tags).unwrap().into());
            packet.payload = b"carried".repeat(if random.u8(..8) == 0 { 195 } else { 5 });
            packet.hop_limit = if random.u8(..16) == 0 { 1 } else { 9 };
            packet.bytes()
        };
        let frames = (0..500).map(frame).collect_vec();
        pin_to_cpu(0);
        for rp_filter in [0, 1] {
            sysctl("ipv4/conf/vlan0/rp_filter", rp_filter);
            let redirects = || bed.metrics().sum("redirects_total interface=eth0 target=route");
            let before = redirects();
            let [by_kernel, by_route] = ["pass", "route"].map(|action| {
                bed.reload(&policy(mode, action));
                forwarded(&bed, &wires, &frames)
            });
            assert_same(&by_route, &by_kernel, &format!("{mode}, rp_filter {rp_filter}"));
            let (in_xdp, tagged) = (
                redirects() - before,
                by_kernel.iter().filter(|(wire, _)| *wire >= bed.peers.len()).count(),
            );
            println!("{mode}: {} forwarded, {tagged} tagged, {in_xdp} in XDP", by_kernel.len());
            assert!(tagged > 100 && (in_xdp > 100 || !is_routed_in_xdp(mode)));
        }
        bed.expect_balance();
    }
}
