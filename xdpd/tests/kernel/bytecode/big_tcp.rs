//! The parser accepts every packet that the kernel accepts. In generic mode, that includes the
//! large packets of GSO, GRO and BIG TCP.

use std::net::{IpAddr, TcpListener, UdpSocket};
use std::time::Duration;

use netlink_packet_core::{DefaultNla, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{LinkAttribute, LinkMessage};
use netlink_sys::protocols::NETLINK_ROUTE;
use xdpd_lab::frame::*;
use xdpd_lab::{Program, eventually, pin_to_cpu, run, scaled};

use crate::support::probe::is_linux_6_1;
use crate::support::testbed::{Testbed, transfer};

const POLICY: &str = r#"rules = [
    { name = "big", length = 65535, dport = 80, action = "pass" },
    { name = "merged", length = "1501-65534", dport = [80, 4789], action = "pass" },
    { name = "web", dport = [80, 4789], action = "pass" },
    { name = "rest", proto = ["tcp", "udp"], action = "drop" },
]"#;

/// Raises a device's GSO and GRO size limits. Uses netlink, because Debian 12's `ip` lacks the IPv4
/// attributes (63 and 64).
fn allow_big_tcp(device: &str) {
    let mut link = LinkMessage::default();
    link.header.index = nix::net::if_::if_nametoindex(device).unwrap();
    let sizes = [libc::IFLA_GSO_MAX_SIZE, libc::IFLA_GRO_MAX_SIZE, 63, 64];
    let size = |kind| LinkAttribute::Other(DefaultNla::new(kind, 185_000u32.to_ne_bytes().into()));
    link.attributes = sizes.map(size).into();
    let mut message = NetlinkMessage::from(RouteNetlinkMessage::SetLink(link));
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    netlink_sys::Socket::new(NETLINK_ROUTE).unwrap().send(&bytes, 0).unwrap();
    assert!(run(&format!("ip -d link show {device}")).contains("gso_max_size 185000"));
}

/// Transfers data over TCP until `rule` matches another packet, and checks that nothing is dropped.
fn sends_until(bed: &Testbed, address: IpAddr, rule: &str) {
    let listener = TcpListener::bind((address, 80)).unwrap();
    let matched = || bed.metrics().sum(&format!("rule_packets_total rule={rule}"));
    let before = matched();
    let has_matched = (0..10).any(|_| {
        transfer(&bed.peers[0].namespace, &listener, address, scaled(32 << 20, 4 << 20));
        assert_eq!(
            bed.metrics().sum("packets_total action=drop"),
            0,
            "{}",
            bed.ctl("stats").stdout
        );
        matched() > before
    });
    assert!(has_matched, "no packet to {address} was {rule}");
}

fn generic(device: &str) -> Testbed {
    let bed = Testbed::new(1, &format!("interfaces.{device}.mode = 'generic'\n{POLICY}"));
    bed.peers[0].enable_ipv6();
    bed.peers[0].namespace.run("ethtool -K wire tx on tso on gso on");
    bed.peers[0].namespace.inside(|| allow_big_tcp("wire"));
    bed
}

#[test]
fn big_tcp_passes_and_rules_see_its_ports() {
    let bed = generic("eth0");
    sends_until(&bed, bed.peers[0].address6(1).into(), "big");
    sends_until(
        &bed,
        bed.peers[0].address(1).into(),
        if is_linux_6_1() { "merged" } else { "big" },
    );
}

#[test]
fn what_gro_merges_below_a_bridge_passes() {
    let bed = generic("br0");
    let peer = &bed.peers[0];
    run("ip link add name br0 address 02:00:00:00:00:01 up type bridge");
    run("ip address flush dev eth0");
    run("ip link set eth0 master br0");
    std::fs::write("/proc/sys/net/ipv6/conf/br0/disable_ipv6", "0").unwrap();
    run("ip address add 198.18.0.1/24 dev br0");
    run("ip address add 2001:db8::1/64 dev br0 nodad");
    eventually("br0 is attached", || bed.interface("br0")["attached"] == true);
    sends_until(&bed, peer.address6(1).into(), "big");

    peer.namespace.run("ethtool -K wire tso off");
    run("ethtool -K eth0 gro on");
    allow_big_tcp("eth0");
    sends_until(&bed, peer.address(1).into(), "merged");
    sends_until(&bed, peer.address6(1).into(), "merged");
}

#[test]
fn tcp_in_a_tunnel_passes_unsegmented() {
    let bed = generic("eth0");
    let add_tunnel = |own: u8, other: u8| {
        run(&format!("ip link add vx up type vxlan id 1 dstport 4789 remote 198.18.0.{other}"));
        run("ip link set vx mtu 1400");
        run(&format!("ip address add 10.0.0.{own}/24 dev vx"));
    };
    add_tunnel(1, 2);
    bed.peers[0].namespace.inside(|| add_tunnel(2, 1));
    sends_until(&bed, [10, 0, 0, 1].into(), "merged");
}

/// Mutates each header byte in turn. If the kernel still delivers the datagram to the socket, the
/// program must have found its port too.
#[test]
fn no_datagram_that_the_kernel_delivers_is_malformed() {
    let bed = Testbed::new(
        2,
        "interfaces.eth1.default = 'drop'\nrules = [{ name = 'p', dport = 7, action = 'pass' }]",
    );
    let (peer, program) = (&bed.peers[0], bed.program("eth1"));
    peer.enable_ipv6();
    let socket = UdpSocket::bind("[::]:7").unwrap();
    let (v4, wire) = (peer.udp(7), peer.wire());
    let v6 = v4.clone().from("2001:db8::2");
    let bases = [
        Packet { options: 1, tags: vec![(0x8100, 0)], ..v4.clone() },
        Packet { extensions: vec![(HOP_BY_HOP, 1), (DESTINATION_OPTIONS, 1)], ..v6.clone() },
        Packet { extensions: vec![(ROUTING, 1)], fragment: Some((0, false)), ..v6.clone() },
        v4,
        v6,
    ];
    let mut frames = Vec::new();
    for base in bases {
        let (whole, ip) = (base.bytes(), 14 + 4 * base.tags.len());
        for at in 12..whole.len() - base.payload.len() {
            let values = [
                0,
                1,
                0xFF,
                whole[at].wrapping_sub(1),
                whole[at].wrapping_add(1),
                whole[at] ^ 0x10,
            ];
            for (value, trailer) in values.into_iter().flat_map(|value| [(value, 0), (value, 9)]) {
                let mut frame = whole.clone();
                frame[at] = value;
                if base.src.is_ipv4() {
                    frame[ip + 10..ip + 12].fill(0);
                    let sum = checksum(&frame[ip..][..20 + 4 * usize::from(base.options)]);
                    frame[ip + 10..ip + 12].copy_from_slice(&sum);
                }
                frame.resize(frame.len() + trailer, 0);
                frames.push(frame);
            }
        }
    }
    // On a single CPU, a datagram reaches the socket before the marker that is sent after it.
    pin_to_cpu(0);
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let marker = Packet { payload: b"marker".into(), ..peer.udp(7) }.bytes();
    let mut delivered = 0;
    for frame in frames.iter().step_by(scaled(1, 3)) {
        wire.send([frame, &marker]);
        let mut payload = [0; 6];
        while socket.recv(&mut payload).map(|length| &payload[..length] != b"marker").unwrap() {
            delivered += 1;
            assert_eq!(program.verdict(frame), Program::PASS, "{frame:02x?}");
        }
    }
    assert!(delivered > scaled(600, 200), "only {delivered} were delivered");
}
