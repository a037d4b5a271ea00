//! The frames of public attack captures, and of generated attacks.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use pcap_file::pcap::PcapReader;

use super::clients::{REQUEST_BYTES, TCP_PORT, UDP_PORT};
use crate::frame::{ACK, ICMP, ICMPV6, Packet, SYN, TCP, UDP, checksum};
use crate::scale::test_data;

/// The source MAC that tells a flood's frames from the clients'. No rule of the guard looks at it.
pub(super) const FLOOD_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x66];
const FRAMES: usize = 8192;
const RST: u8 = 0x04;

pub const CAPTURES: [&str; 3] = ["syn-flood", "snmp-reflection", "dns-reflection"];

/// Turns a UDP packet for the service, from a random source, into a packet of the flood.
type Shape = fn(Packet, &mut Rng) -> Packet;

pub const GENERATED: &[(&str, Shape)] = &[
    ("NTP reflection at closed ports", |packet, random| Packet {
        sport: 123,
        dport: random.u16(10_000..30_000),
        ..filled(packet, 440)
    }),
    ("SSDP reflection at the service", |packet, random| Packet {
        sport: 1900,
        ..filled(packet, random.usize(250..350))
    }),
    ("Eight reflectors at the service", |packet, random| {
        let sport = [19, 111, 137, 389, 3283, 3702, 5683, 11211][random.usize(..8)];
        Packet { sport, ..garbage(packet, random.usize(100..1400), random) }
    }),
    ("SYNs like a real client's", |packet, _| segment(packet, SYN)),
    ("SYN-ACKs", |packet, random| Packet {
        sport: 443,
        dport: random.u16(10_000..30_000),
        ..segment(packet, SYN | ACK)
    }),
    ("ACKs at the service", |packet, _| segment(packet, ACK)),
    ("RSTs at the service", |packet, _| segment(packet, RST)),
    ("Pings", |packet, _| Packet { proto: ICMP, flags: 8, ..filled(packet, 56) }),
    ("Random ICMP", |packet, random| Packet {
        proto: ICMP,
        flags: random.u8(..),
        icmp_code: random.u8(..),
        ..packet
    }),
    ("Later fragments", |packet, random| Packet {
        fragment: Some((random.u16(1..4000), true)),
        ..filled(packet, 1400)
    }),
    ("First fragments at the service", |packet, random| Packet {
        fragment: Some((0, true)),
        ..garbage(packet, 1400, random)
    }),
    ("Random protocols", |packet, random| Packet {
        proto: random.u8(..),
        dport: 9,
        ..garbage(packet, 64, random)
    }),
    ("Random payloads of one length", |packet, random| garbage(packet, 512, random)),
    ("The same, as long as a request", |packet, random| garbage(packet, REQUEST_BYTES, random)),
    ("IPv6: random payloads", |packet, random| garbage(in_ipv6(packet, random), 512, random)),
    ("IPv6: SYNs", |packet, random| segment(in_ipv6(packet, random), SYN)),
    ("IPv6: pings", |packet, random| Packet {
        proto: ICMPV6,
        flags: 128,
        ..in_ipv6(packet, random)
    }),
    ("Five of these at once", |packet, random| {
        GENERATED[[0, 3, 5, 7, 12][random.usize(..5)]].1(packet, random)
    }),
];

fn filled(packet: Packet, bytes: usize) -> Packet {
    Packet { payload: (0..bytes).map(|at| at as u8).collect(), ..packet }
}

fn garbage(packet: Packet, bytes: usize, random: &mut Rng) -> Packet {
    Packet { payload: (0..bytes).map(|_| random.u8(..)).collect(), ..packet }
}

fn segment(packet: Packet, flags: u8) -> Packet {
    Packet { proto: TCP, dport: TCP_PORT, flags, window: 64_240, payload: Vec::new(), ..packet }
}

fn in_ipv6(packet: Packet, random: &mut Rng) -> Packet {
    let src = Ipv6Addr::from(0x3FFF << 112 | random.u128(..1 << 108)).into();
    Packet { src, dst: Ipv6Addr::new(0x2001, 0xDB8, 0, 0, 0, 0, 0, 1).into(), ..packet }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aim {
    ClosedPorts,
    Services,
}

/// Frames for the lab's first interface, to be sent over and over.
pub struct Flood(pub Vec<Vec<u8>>);

impl Flood {
    pub fn generated(shape: impl Fn(Packet, &mut Rng) -> Packet) -> Self {
        let random = &mut Rng::with_seed(14);
        let frame = |_| {
            let src = IpAddr::from(Ipv4Addr::from(random.u32(11 << 24..100 << 24)));
            let (sport, hop_limit) = (random.u16(1024..), random.u8(40..64));
            let packet = Packet {
                src_mac: FLOOD_MAC,
                src,
                sport,
                hop_limit,
                dport: UDP_PORT,
                ..Packet::default()
            };
            shape(packet, random).bytes()
        };
        Self((0..FRAMES).map(frame).collect())
    }

    /// Returns the flood of that name in [`GENERATED`].
    pub fn named(name: &str) -> Self {
        Self::generated(GENERATED.iter().find(|flood| flood.0 == name).expect("no such flood").1)
    }

    /// Reads one of [`CAPTURES`]. Returns `None` without the public test data.
    pub fn captured(name: &str, aim: Aim) -> Option<Self> {
        let file = File::open(test_data(&format!("attacks/{name}.pcap"))?).unwrap();
        let (mut reader, mut frames) = (PcapReader::new(file).unwrap(), Vec::new());
        while let Some(record) = reader.next_packet() {
            let mut frame = record.unwrap().data().to_vec();
            frame[..12].copy_from_slice(&[Packet::default().dst_mac, FLOOD_MAC].concat());
            aim_at(&mut frame, aim);
            frames.push(frame);
        }
        Some(Self(frames))
    }
}

/// Rewrites the destination port if `aim` asks for it. Also repairs the TCP or UDP checksum, or the
/// stack would have less to do than in the real attack.
fn aim_at(frame: &mut [u8], aim: Aim) {
    let word = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
    let (start, end) = (14 + 4 * usize::from(frame[14] & 15), 14 + usize::from(word(16)));
    let (proto, is_later, is_first) = (frame[23], word(20) & 0x1FFF != 0, word(20) & 0x2000 != 0);
    let (port, sum_offset) = match proto {
        TCP if !is_later => (TCP_PORT, start + 16),
        UDP if !is_later => (UDP_PORT, start + 6),
        _ => return,
    };
    if aim == Aim::Services {
        frame[start + 2..start + 4].copy_from_slice(&port.to_be_bytes());
    }
    frame[sum_offset..sum_offset + 2].fill(0);
    if !is_first {
        let length = ((end - start) as u16).to_be_bytes();
        let sum = checksum(&[&frame[26..34], &[0, proto], &length, &frame[start..end]].concat());
        frame[sum_offset..sum_offset + 2].copy_from_slice(&sum);
    }
}
