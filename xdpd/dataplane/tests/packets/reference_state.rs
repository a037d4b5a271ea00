//! Compares the `state` field with the reference model, while random packets arrive and leave.
//!
//! The packets use few addresses and ports, so that they often belong to an earlier exchange.

use std::any::Any;
use std::collections::BTreeMap;
use std::env;
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};
use xdpd_lab::frame::{ACK, FIN, ICMP, ICMPV6, Packet, RST, SYN, TCP, UDP};
use xdpd_lab::reference::{
    Condition, Exchanges, Fields, Policy, Random, Rule, Socket, State, Tuple,
};
use xdpd_lab::{Wire, run, scaled};

use crate::reference::Run;
use crate::rig::Rig;

const GRE: u8 = 47;
/// The host has a TCP listener and a bound UDP socket on the first port, and a connected UDP socket
/// on the second. The third is closed.
const LOCAL_PORTS: [u16; 3] = [80, 443, 53];
const REMOTE_PORTS: [u16; 2] = [40000, 1023];

/// The addresses of one round in one IP family. Each round uses new addresses, so that the flows of
/// earlier rounds do not match.
struct Addresses {
    host: IpAddr,
    /// An address behind the host, for which XDP's socket lookup finds nothing.
    container: IpAddr,
    remote: [IpAddr; 2],
}

impl Addresses {
    fn of_round(round: u8, is_ipv6: bool) -> Self {
        let address = |last: u8| match is_ipv6 {
            true => IpAddr::from([0x2001, 0xDB8, 0x100, round.into(), 0, 0, 0, last.into()]),
            false => IpAddr::from([10, 0, round, last]),
        };
        Self { host: address(1), container: address(2), remote: [address(3), address(4)] }
    }

    /// Opens the host's sockets, and returns their model and the sockets to keep open. Both ends of
    /// the TCP connection are on the loopback device.
    fn open_sockets(&self) -> ([Socket; 4], impl Any + use<>) {
        for address in [self.host, self.remote[0]] {
            run(&format!(
                "ip address add {address} dev lo {}",
                ["", "nodad"][usize::from(address.is_ipv6())]
            ));
        }
        let service = (self.host, LOCAL_PORTS[0]);
        let (local, remote) = ((self.host, LOCAL_PORTS[1]), (self.remote[0], REMOTE_PORTS[0]));
        let listener = TcpListener::bind(service).unwrap();
        let (bound, connected) =
            (UdpSocket::bind(service).unwrap(), UdpSocket::bind(local).unwrap());
        connected.connect(remote).unwrap();
        let client = connect_from(remote, service);
        let accepted = listener.accept().unwrap();
        let model = [
            Socket::Bound(TCP, service),
            Socket::Bound(UDP, service),
            Socket::Connected(Tuple { proto: UDP, local, remote }),
            Socket::Connected(Tuple { proto: TCP, local: service, remote }),
        ];
        (model, (listener, bound, connected, client, accepted))
    }

    fn inbound(&self, random: &mut Random) -> Packet {
        let icmp = if self.host.is_ipv4() { ICMP } else { ICMPV6 };
        let proto = random.pick(&[TCP, TCP, TCP, UDP, UDP, icmp, GRE]);
        let flags = match proto {
            TCP => random.pick(&[SYN, SYN, SYN | ACK, SYN | FIN, ACK, ACK, ACK | FIN, RST, 0]),
            ICMP => random.pick(&[0, 8]),
            _ => random.pick(&[129, 128]),
        };
        Packet {
            src: random.pick(&self.remote),
            dst: random.pick(&[self.host, self.container]),
            sport: random.pick(&REMOTE_PORTS),
            dport: random.pick(&LOCAL_PORTS),
            echo_id: random.rng.u16(..4),
            acknowledgment: random.rng.u32(..3),
            proto,
            flags,
            ..Packet::default()
        }
    }

    fn outbound(&self, random: &mut Random) -> Packet {
        // Use an unassigned MAC address, so that the peer does not answer.
        let mut packet = Packet { dst_mac: [2, 9, 9, 9, 9, 9], ..self.inbound(random).reversed() };
        if packet.proto == TCP {
            let opening = if packet.src == self.container { SYN | ACK } else { ACK };
            packet.flags = random.pick(&[SYN, ACK, opening, opening, RST, RST, RST]);
            packet.sequence = if packet.flags == RST { 2000 } else { random.rng.u32(..2) };
        }
        packet
    }

    /// Generates an incoming packet, an ICMP error paired with the packet that it quotes, or two
    /// fragments of one datagram.
    fn arrivals(&self, random: &mut Random, fragment_id: u16) -> Vec<(Packet, Option<Packet>)> {
        let packet = self.inbound(random);
        match random.rng.u32(..8) {
            0 => {
                let quoted = self.outbound(random);
                let (proto, types) =
                    if self.host.is_ipv4() { (ICMP, [3, 11, 12]) } else { (ICMPV6, [1, 2, 4]) };
                let error =
                    Packet { proto, flags: random.pick(&types), payload: quoted.ip(), ..packet };
                vec![(error, Some(quoted))]
            }
            1 if packet.proto == UDP => {
                let fragment = |offset| Packet {
                    fragment: Some((offset, true)),
                    fragment_id,
                    ..packet.clone()
                };
                random
                    .pick(&[&[0, 3][..], &[3, 0]])
                    .iter()
                    .map(|&offset| (fragment(offset), None))
                    .collect()
            }
            _ => vec![(packet, None)],
        }
    }
}

fn connect_from(own: (IpAddr, u16), server: (IpAddr, u16)) -> TcpStream {
    let family = if own.0.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let client = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    let address = |end: (IpAddr, u16)| SockaddrStorage::from(std::net::SocketAddr::from(end));
    socket::bind(client.as_raw_fd(), &address(own)).unwrap();
    socket::connect(client.as_raw_fd(), &address(server)).unwrap();
    client.into()
}

/// Gives each state a different verdict, so that a wrong state fails at once, on the packet
/// concerned.
fn one_rule_for_each_state() -> Policy {
    let rules =
        State::ALL.into_iter().zip(["pass", "tx", "cpu:both", "drop"]).map(|(state, action)| {
            Rule {
                name: state.word().into(),
                conditions: vec![Condition::State(vec![state])],
                action,
            }
        });
    Policy { file_rules: rules.collect(), ..Policy::default() }
}

/// Set `XDPD_SEED` to try other packets and policies.
#[also_on(linux_6_1, arm64)]
#[test]
fn random_exchanges() {
    let first_seed: u64 = env::var("XDPD_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (mut rig, mut seen) = (Rig::new(""), BTreeMap::new());
    let wire = Wire::open("eth0");
    for round in 0..scaled(40, 2) {
        println!("round {round}");
        let mut random = Random::new(first_seed + u64::from(round));
        let families = [false, true].map(|is_ipv6| Addresses::of_round(round, is_ipv6));
        let sockets = families.each_ref().map(Addresses::open_sockets);
        let mut exchanges = Exchanges::new(sockets.iter().flat_map(|(model, _)| *model));
        random.anchors =
            families.iter().flat_map(|family| [family.host, family.remote[0]]).collect();
        let policy = match round % 4 {
            0 => one_rule_for_each_state(),
            _ => random.policy_with_state([3, 12, 80][usize::from(round) % 3]),
        };
        rig.install(&policy.toml_with_all_rules());

        let mut run = Run::start(&rig, &policy);
        for step in 0..scaled(1500, 400) {
            let family = &families[random.rng.usize(..2)];
            if random.rng.u32(..8) == 0 {
                let packet = family.outbound(&mut random);
                wire.send([packet.bytes()]);
                exchanges.note_leaving(&packet);
                continue;
            }
            for (packet, quoted) in family.arrivals(&mut random, step) {
                let (frame, state) = (packet.bytes(), exchanges.state(&packet, quoted.as_ref()));
                let decision = run.check(&frame, &Fields::of(&frame).with_state(state));
                exchanges.note_arriving(&packet, state, &decision);
                if decision.has_asked_for_state {
                    *seen.entry(state.word()).or_insert(0) += 1;
                }
            }
        }
        run.finish();
    }
    println!("rules have asked for these states: {seen:?}");
    assert!(seen.len() == State::ALL.len() && seen.values().all(|&count| count >= scaled(200, 3)));
}
