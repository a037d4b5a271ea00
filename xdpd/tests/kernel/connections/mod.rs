//! Connection tracking with real sockets: the field `state`, and SYN cookies.

pub mod cookies;
mod groups;
mod idling;
pub mod network;
mod other_tools;
mod published_ports;
pub mod segments;

use std::fs;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;

use nix::sys::socket::{setsockopt, sockopt};
use xdpd_lab::frame::{ACK, ICMP, ICMPV6, Packet, SYN, TCP};
use xdpd_lab::reference::read_capture;
use xdpd_lab::{Program, eventually, run, scaled, test_data};

use crate::lifecycle::no_gap::resources::PINS;
use crate::support::fates::fates;
use crate::support::testbed::{MODES, TIMEOUT, Testbed};
use network::{DENY, Network, assert_delivers, with_timeout};

fn states(bed: &Testbed, packets: &[Packet]) -> Vec<String> {
    let found = fates(bed, "eth0", packets.iter().map(Packet::bytes));
    found.into_iter().map(|fate| fate.state.unwrap_or_default()).collect()
}

#[test]
fn one_rule_lets_the_host_and_its_container_work() {
    for mode in &MODES[..scaled(2, 1)] {
        let network = Network::new(&DENY.replacen('\n', &format!("\nmode = '{mode}'\n"), 1));
        network.check_that_all_works_from(&network.host);
        network.check_that_all_works_from(network.container());
        network.bed.expect("dropped_packets_total", 0);
    }
}

#[test]
fn unasked_packets_of_the_same_shapes_are_dropped() {
    let network = Network::new(DENY);
    let (bed, mut unasked) = (&network.bed, Vec::new());
    let closed_off = with_timeout(UdpSocket::bind("[::]:5000").unwrap());
    let _listener = TcpListener::bind("[::]:5000").unwrap();
    for address in network.server_addresses() {
        let exchange = network.exchange(&network.host, address, false);
        let (src, dst, dport) = (address, exchange.from.ip(), exchange.from.port());
        let udp = Packet { src, dst, dport, sport: 53, ..bed.peers[0].udp(0) };
        let (icmp, reply, error) = if src.is_ipv4() { (ICMP, 0, 3) } else { (ICMPV6, 129, 2) };
        let never_sent = Packet { src: dst, dst: src, sport: dport, dport: 53, ..udp.clone() };
        unasked.extend([
            udp.clone(),
            Packet { fragment: Some((185, false)), ..udp.clone() },
            Packet { proto: icmp, flags: reply, ..udp.clone() },
            Packet { proto: icmp, flags: error, payload: never_sent.ip(), ..udp.clone() },
            Packet { proto: 47, ..udp.clone() },
        ]);
        for flags in [SYN, SYN | ACK, ACK, 0x04] {
            unasked.extend([dport, 5000].map(|dport| Packet {
                proto: TCP,
                flags,
                dport,
                ..udp.clone()
            }));
        }
        // The kernel sends this in two fragments.
        let sender = network.server.namespace.inside(|| UdpSocket::bind((src, 0))).unwrap();
        sender.send_to(&[1; 2000], (dst, 5000)).unwrap();
    }
    bed.expect("dropped_packets_total reason=default", 4);
    bed.wire().send(unasked.iter().map(Packet::bytes));
    bed.expect("dropped_packets_total reason=default", 4 + unasked.len() as u64);
    closed_off.set_nonblocking(true).unwrap();
    assert!(closed_off.recv(&mut [0; 8]).is_err());
}

#[test]
fn attacks_are_dropped_whole() {
    let bed = Testbed::new(1, DENY);
    let frames: Vec<_> = match test_data("attacks") {
        Some(dir) => {
            let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
            let captures = paths.filter(|path| path.extension() == Some("pcap".as_ref()));
            captures.flat_map(|path| read_capture(&path)).collect()
        }
        None => (1..999)
            .map(|dport| {
                Packet { proto: TCP, flags: SYN | ACK, dport, ..Packet::default() }.bytes()
            })
            .collect(),
    };
    let program = bed.program("eth0");
    let passed = frames.iter().filter(|frame| program.verdict(frame) != Program::DROP).count();
    println!("{passed} of {} frames passed", frames.len());
    assert!(passed == 0 && frames.len() > 900);
}

#[test]
fn listening_is_what_a_local_socket_would_take() {
    let network = Network::new(&DENY.replace("'related'", "'related', 'listening'"));
    let (bed, peer) = (&network.bed, &network.bed.peers[0]);
    let (listener, _bound) =
        (TcpListener::bind("[::]:80").unwrap(), UdpSocket::bind("[::]:53").unwrap());
    let tcp = |dport, flags| Packet { proto: TCP, flags, ..peer.udp(dport) };
    let taken = [peer.udp(53), tcp(80, SYN), tcp(80, SYN).from("2001:db8::2")];
    assert_eq!(states(bed, &taken), ["listening"; 3]);
    assert_eq!(
        states(bed, &[peer.udp(80), tcp(53, SYN), tcp(80, ACK), tcp(80, SYN | ACK)]),
        ["none"; 4]
    );
    // The host's listener does not make a packet for the container `listening`.
    bed.wire().send(
        [tcp(80, SYN).to("198.18.1.2", 80), peer.udp(0).to("198.18.1.2", 53)]
            .map(|packet| packet.bytes()),
    );
    bed.expect("dropped_packets_total reason=default", 2);
    for cookies in ["1", "2"] {
        network::sysctl("ipv4/tcp_syncookies", cookies);
        for address in [peer.address(1).into(), peer.address6(1).into()] {
            crate::support::testbed::transfer(&peer.namespace, &listener, address, 100_000);
        }
    }
    bed.expect("dropped_packets_total", 2);
}

#[test]
fn flows_outlast_the_policy_and_the_daemon() {
    let mut network = Network::new("");
    let [v4, v6] = network.server_addresses();
    let listener = TcpListener::bind("[::]:22").unwrap();
    let to = SocketAddr::new(network.bed.peers[0].address(1).into(), 22);
    let inbound =
        network.server.namespace.inside(|| TcpStream::connect_timeout(&to, TIMEOUT)).unwrap();
    let mut connections =
        vec![network.connection(&network.host, v6), [listener.accept().unwrap().0, inbound]];
    network.bed.reload(DENY);
    connections.push(network.connection(network.container(), v4));
    let exchanges = [
        network.exchange(&network.host, v4, false),
        network.exchange(network.container(), v6, true),
    ];
    let check = || {
        connections.iter().for_each(|[near, far]| assert_delivers(far, near));
        exchanges.iter().for_each(|exchange| exchange.answer(3000));
    };
    check();
    network
        .bed
        .reload(&format!("{DENY}[[rules]]\nname = 'more'\npayload = '0:00'\naction = 'reject'"));
    check();
    network.bed.daemon.kill();
    check();
    network.exchange(&network.host, v6, false).answer(100);
    network.bed.daemon.resume();
    check();
    network.bed.expect("dropped_packets_total", 0);

    let has = |dir: &str| {
        fs::read_dir(Path::new(PINS).join(dir)).is_ok_and(|mut entries| entries.next().is_some())
    };
    assert!(has("egress") && has("flows-1"));
    network.bed.reload("[interfaces.eth0]");
    assert!(!has("egress") && !has("flows-1"));
}

#[test]
fn a_connection_on_an_upper_device_is_established_and_a_closed_one_is_not() {
    let bed =
        Testbed::new(1, &format!("{DENY}[[rules]]\nname = 'ssh'\ndport = 22\naction = 'pass'"));
    let peer = &bed.peers[0];
    peer.enable_ipv6();
    let listener = TcpListener::bind("[::]:22").unwrap();
    let connect = |address: IpAddr| {
        let to = SocketAddr::new(address, 22);
        let far = peer.namespace.inside(|| TcpStream::connect_timeout(&to, TIMEOUT)).unwrap();
        let near = listener.accept().unwrap().0;
        assert_delivers(&near, &far);
        let from = far.local_addr().unwrap();
        let ack = Packet {
            proto: TCP,
            flags: ACK,
            src: from.ip(),
            sport: from.port(),
            dst: address,
            ..peer.udp(22)
        };
        (near, far, ack)
    };
    // Disable TIME_WAIT, so that the last ACK comes from an orphaned socket that disappears at
    // once.
    network::sysctl("ipv4/tcp_max_tw_buckets", "0");
    let (near, mut far, ack) = connect(peer.address6(1).into());
    drop(near);
    assert_eq!(far.read(&mut [0]).unwrap(), 0);
    drop(far);
    eventually("the connection has ended", || states(&bed, std::slice::from_ref(&ack)) == ["none"]);

    run("ip link add br0 up type bridge");
    run("ip link set eth0 master br0");
    run("ip address flush dev eth0");
    run("ip address add 198.18.0.1/24 dev br0");
    setsockopt(&listener, sockopt::BindToDevice, &"br0".into()).unwrap();
    let (_near, _far, ack) = connect(peer.address(1).into());
    assert_eq!(states(&bed, &[ack]), ["established"]);
}

/// The service's rule may come before the one with `state`, or after it.
#[test]
fn a_flood_that_is_answered_evicts_nothing_and_opens_nothing() {
    let service = "[[rules]]\nname = 'echo'\nproto = 'udp'\ndport = 7\naction = 'pass'\n";
    for config in
        [format!("{DENY}{service}"), DENY.replace("[[rules]]", &format!("{service}[[rules]]"))]
    {
        let network = Network::new(&config);
        let (bed, [address, _]) = (&network.bed, network.server_addresses());
        let own: Vec<_> =
            (0..200).map(|_| network.exchange(&network.host, address, false)).collect();
        // More sources than the flow table has room for.
        let (echo, count) =
            (with_timeout(UdpSocket::bind("0.0.0.0:7").unwrap()), scaled(400_000, 2000));
        let request = |number: u32| Packet {
            src: Ipv4Addr::from(100 << 24 | number).into(),
            ..bed.peers[0].udp(7)
        };
        bed.peers[0].namespace.run("ip route add blackhole 100.0.0.0/8");
        let wire = bed.wire();
        for batch in (0..count).step_by(25) {
            wire.send((batch..batch + 25).map(|number| request(number).bytes()));
            for _ in 0..25 {
                echo.send_to(b"answer", echo.recv_from(&mut [0; 64]).unwrap().1).unwrap();
            }
        }
        own.iter().for_each(|exchange| exchange.answer(100));
        network.exchange(&network.host, address, false).answer(100);
        let program = bed.program("eth0");
        let senders = || (0..count).step_by(count as usize / 1000).map(request);
        assert!(
            senders()
                .all(|packet| program.verdict(&Packet { dport: 8, ..packet }.bytes())
                    == Program::DROP)
        );
        if config.starts_with(DENY) {
            assert!(
                states(bed, &senders().collect::<Vec<_>>())
                    .iter()
                    .all(|state| state == "listening")
            );
        }
    }
}

#[test]
fn only_a_packet_that_reaches_the_rule_is_looked_up() {
    let bed = Testbed::new(1, &DENY.replace("name = 'replies'", "name = 'replies'\ndport = 53"));
    let packets = [53, 54].map(|port| bed.peers[0].udp(port));
    assert_eq!(states(&bed, &packets), ["none", ""]);
    assert_eq!(bed.json("explain --dport 53 --state related")["rule"], "replies");
}

#[test]
fn a_forged_syn_makes_no_blind_segment_established() {
    let bed = Testbed::new(1, &DENY.replace("'related'", "'related', 'listening'"));
    let (_listener, far_end) = (TcpListener::bind("0.0.0.0:80").unwrap(), bed.wire().listening());
    run("ip route add default via 198.18.0.2");
    let tcp = |flags| Packet {
        proto: TCP,
        flags,
        payload: Vec::new(),
        ..bed.peers[0].udp(80).from("203.0.113.9")
    };
    bed.send(&tcp(SYN), 1);
    let answer = far_end.receive(TIMEOUT).unwrap();
    let (sent, mut ack) =
        (u32::from_be_bytes(answer[38..42].try_into().unwrap()), tcp(ACK).bytes());
    for (ahead, verdict) in [(0, Program::DROP), (1, Program::PASS), (1 << 20, Program::DROP)] {
        ack[42..46].copy_from_slice(&sent.wrapping_add(ahead).to_be_bytes());
        assert_eq!(bed.program("eth0").verdict(&ack), verdict, "{ahead}");
    }
}

#[test]
fn later_fragments_share_the_fate_of_the_latest_first_one() {
    let bed =
        Testbed::new(1, &format!("{DENY}[[rules]]\nname = 'dns'\ndport = 53\naction = 'pass'"));
    let fragment = |port, offset| Packet {
        fragment: Some((offset, true)),
        payload: vec![0; 64],
        ..bed.peers[0].udp(port)
    };
    let passes = [(53, 9), (53, 0), (53, 9), (54, 0), (53, 9)]
        .map(|(port, offset)| bed.passes(&fragment(port, offset)));
    assert_eq!(passes, [false, true, true, false, false]);
}
