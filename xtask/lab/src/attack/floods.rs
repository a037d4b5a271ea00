//! The frames of public attack captures, and of generated attacks.

use std::fs::File;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;

use fastrand::Rng;
use pcap_file::pcap::PcapReader;

use super::addresses::Family;
use super::clients::Errand;
use super::services::{REQUEST_BYTES, TCP_PORT, UDP_PORT};
use crate::frame::{ACK, ICMP, ICMPV6, Packet, RST, SYN, TCP, UDP, checksum};
use crate::scale::test_data;

/// Two source MACs tell a flood's frames from the clients'. No rule of the guard looks at them.
/// A frame with this one gets a new forged source each time that it is sent.
pub(super) const FORGER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x66];
/// A frame with this one keeps its source.
pub(super) const FIXED_SOURCE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x67];
/// A router replaces the MAC addresses, so a generated flood also has this DSCP.
pub(super) const FLOOD_DSCP: u8 = 1;
/// The hop limits with which both floods and the crowd's UDP requests arrive.
pub(super) const HOP_LIMITS: Range<u8> = 40..64;
const FRAMES: usize = 8192;
/// The ports that Linux gives to its clients.
const EPHEMERAL_PORTS: Range<u16> = 32_768..61_000;
const HOST6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xDB8, 0, 0, 0, 0, 0, 1);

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
    Packet { src: Family::V6.forged_address(random), dst: HOST6.into(), ..packet }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aim {
    ClosedPorts,
    Services,
}

/// Frames for the lab's first interface, to be sent over and over.
pub struct Flood(pub Vec<Vec<u8>>);

impl Flood {
    /// A flood in which each packet has a new forged source, unless `shape` sets a source itself.
    pub fn generated(shape: impl Fn(Packet, &mut Rng) -> Packet) -> Self {
        Self::forged(Family::V4, shape)
    }

    /// Like [`Self::generated`], in either family.
    pub fn forged(family: Family, shape: impl Fn(Packet, &mut Rng) -> Packet) -> Self {
        let random = &mut Rng::with_seed(14);
        let frame = |_| {
            let src = family.forged_address(random);
            let packet = shape(packet_from(src, random), random);
            // A shape that only moves the packet to IPv6 leaves it forged.
            let is_forged = packet.src == src || packet.src.is_ipv6() != src.is_ipv6();
            let src_mac = if is_forged { FORGER_MAC } else { FIXED_SOURCE_MAC };
            Packet { src_mac, ..packet }.bytes()
        };
        Self((0..FRAMES).map(frame).collect())
    }

    /// Packets from each of `sources` in turn: a botnet, or real clients at a rate that is too high
    /// for sockets. Each entry keeps its port. List a source several times to make it send more.
    pub fn from_sources(sources: &[IpAddr], shape: impl Fn(Packet, &mut Rng) -> Packet) -> Self {
        let random = &mut Rng::with_seed(14);
        let mut packets: Vec<_> = sources.iter().map(|&src| packet_from(src, random)).collect();
        random.shuffle(&mut packets);
        let frames = packets.iter().cycle().take(FRAMES.next_multiple_of(sources.len()));
        Self(frames.map(|packet| shape(packet.clone(), random).bytes()).collect())
    }

    /// The shape of a valid request to `port`. It differs in nothing from those of the crowd.
    pub fn requests(port: u16) -> impl Fn(Packet, &mut Rng) -> Packet {
        move |packet, random| Packet {
            dport: port,
            payload: Errand::request(random.u64(..10)).into(),
            ..packet
        }
    }

    /// The shape of random bytes, which the service reads and does not answer.
    pub fn junk(bytes: Range<usize>) -> impl Fn(Packet, &mut Rng) -> Packet {
        move |packet, random| garbage(packet, random.usize(bytes.clone()), random)
    }

    /// The shape of a SYN to one of `ports`.
    pub fn syns(ports: Range<u16>) -> impl Fn(Packet, &mut Rng) -> Packet {
        move |packet, random| Packet {
            dport: random.u16(ports.clone()),
            sequence: random.u32(..),
            ..segment(packet, SYN)
        }
    }

    /// Returns the flood of that name in [`GENERATED`].
    pub fn named(name: &str) -> Self {
        Self::generated(GENERATED.iter().find(|flood| flood.0 == name).expect("no such flood").1)
    }

    /// Reads one of [`CAPTURES`]. Returns `None` without the public test data.
    pub fn captured(name: &str, aim: Aim) -> Option<Self> {
        let file = File::open(test_data(&format!("attacks/{name}.pcap"))?).unwrap();
        let (mut reader, mut frames) = (PcapReader::new(file).unwrap(), Vec::new());
        // Reflectors are real hosts, which send again. The sources of the SYNs were forged.
        let src_mac = if name == "syn-flood" { FORGER_MAC } else { FIXED_SOURCE_MAC };
        while let Some(record) = reader.next_packet() {
            let mut frame = record.unwrap().data().to_vec();
            frame[..12].copy_from_slice(&[Packet::default().dst_mac, src_mac].concat());
            aim_at(&mut frame, aim);
            frames.push(frame);
        }
        Some(Self(frames))
    }
}

/// A UDP packet for the service, with headers like those of the crowd.
fn packet_from(src: IpAddr, random: &mut Rng) -> Packet {
    let packet = Packet::default();
    Packet {
        src_mac: FIXED_SOURCE_MAC,
        src,
        dst: if src.is_ipv4() { packet.dst } else { HOST6.into() },
        sport: random.u16(EPHEMERAL_PORTS),
        dport: UDP_PORT,
        hop_limit: random.u8(HOP_LIMITS),
        traffic_class: FLOOD_DSCP << 2,
        fragment_id: random.u16(..),
        ..packet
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
