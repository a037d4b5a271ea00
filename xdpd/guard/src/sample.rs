//! One sampled packet, and the values of its fields.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt};
use xdpd_abi::context::{Address, Packet};
use xdpd_abi::fields::{Field, ICMPV6_TYPES, NO_BYTE, NO_SHORT};
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::sampling::Sampled;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::{Proto, Rate};

/// So many bytes after the transport header are searched.
pub const PAYLOAD_BYTES: usize = 16;
/// UDP's and ICMP's.
const SHORT_HEADER: usize = 8;

/// The source or destination of a packet with these traits. `None` if the frame is not IP.
pub fn address(traits: u32, Address { high, low }: Address) -> Option<Prefix> {
    let family = match traits & Packet::IP {
        Packet::IPV4 => Family::V4,
        Packet::IPV6 => Family::V6,
        _ => return None,
    };
    Some(Prefix::from_bits(family, u128::from(high) << 64 | u128::from(low), u8::MAX))
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub packet: Packet,
    /// How many packets it stands for.
    pub weight: f64,
    pub outcome: Outcome,
    pub state: State,
    /// Whether the host answers from its UDP port, which it can do through NAT without a socket.
    pub is_served: bool,
    /// Whether it completes a connection to one of the host's listeners.
    pub ends_handshake: bool,
    /// The interface's slot.
    pub interface: u16,
    pub(crate) payload: [u8; PAYLOAD_BYTES],
    pub(crate) payload_length: u8,
}

impl Sample {
    pub fn new(record: &Sampled, weight: f64) -> Self {
        Self::of_frame_start(record, record.frame.len(), weight)
    }

    /// For a frame of which only the first `captured` bytes are known. The padding after them is
    /// not taken for payload.
    pub fn of_frame_start(
        Sampled { packet, trace, is_served, ends_handshake, frame, .. }: &Sampled,
        captured: usize,
        weight: f64,
    ) -> Self {
        let frame = &frame[..captured.min(frame.len())];
        let mut sample = Self {
            packet: *packet,
            weight,
            outcome: Outcome::from_value(trace.outcome),
            state: State::from_value(trace.state).unwrap_or(State::Unknown),
            is_served: *is_served != 0,
            ends_handshake: *ends_handshake != 0,
            interface: trace.interface,
            payload: [0; _],
            payload_length: 0,
        };
        if let Some(header) = sample.header_length() {
            let length = usize::from(packet.transport_length).saturating_sub(header);
            let rest = frame.get(packet.transport_offset as usize + header..).unwrap_or_default();
            let known = length.min(rest.len()).min(PAYLOAD_BYTES);
            sample.payload[..known].copy_from_slice(&rest[..known]);
            sample.payload_length = known as u8;
        }
        sample
    }

    /// Takes [`Packet`]'s constants.
    pub fn is(&self, any_of: u32) -> bool {
        self.packet.traits & any_of != 0
    }

    pub fn proto(&self) -> Proto {
        Proto(self.packet.proto)
    }

    pub fn src(&self) -> Option<Prefix> {
        address(self.packet.traits, self.packet.src)
    }

    pub fn dst(&self) -> Option<Prefix> {
        address(self.packet.traits, self.packet.dst)
    }

    /// Tells senders apart. One with IPv6 has a whole /64.
    pub(crate) fn sender(&self) -> u64 {
        self.packet.src.high
    }

    pub fn bytes(&self) -> f64 {
        self.weight * f64::from(self.packet.frame_length)
    }

    /// Whether a rule could be aimed at it, and it is no part of an established exchange.
    pub fn is_unsolicited(&self) -> bool {
        self.is(Packet::IP)
            && !self.is(Packet::NEIGHBOR | Packet::MALFORMED)
            && matches!(self.state, State::Unknown | State::Listening)
    }

    pub fn is_first_fragment(&self) -> bool {
        self.is(Packet::FRAGMENT) && !self.is(Packet::LATER_FRAGMENT)
    }

    /// Its first bytes, as far as it has them.
    pub fn payload(&self) -> &[u8] {
        &self.payload[..self.payload_length.into()]
    }

    fn header_length(&self) -> Option<usize> {
        let is_udp = self.proto() == Proto::UDP && self.packet.sport != NO_SHORT;
        match self.is(Packet::TCP) {
            true => Some(usize::from(self.transport_byte(12) >> 4) * 4),
            false => (is_udp || self.is(Packet::ICMP)).then_some(SHORT_HEADER),
        }
    }

    fn transport_byte(&self, offset: usize) -> u8 {
        bytemuck::bytes_of(&self.packet.transport_header)[offset]
    }

    /// As the programs see a field that is a number. `None` if the packet lacks it, or if samples
    /// do not tell.
    pub fn value(&self, field: Field) -> Option<u32> {
        let (packet, is_ip, is_ipv4) = (&self.packet, self.is(Packet::IP), self.is(Packet::IPV4));
        let ip = |offset: usize| u32::from(bytemuck::bytes_of(&packet.ip_header)[offset]);
        let transport = |offset| u32::from(self.transport_byte(offset));
        let short = |number| Some(number).filter(|&it| it != NO_SHORT);
        match field {
            Field::EtherType => short(packet.ether_type),
            Field::Proto => Some(packet.proto).filter(|&it| it != NO_BYTE),
            Field::Sport => short(packet.sport),
            Field::Dport => short(packet.dport),
            Field::Length if is_ipv4 => Some(ip(2) << 8 | ip(3)),
            Field::Length if is_ip => Some(((ip(4) << 8 | ip(5)) + 40).min(0xFFFF)),
            Field::HopLimit if is_ip => Some(ip(if is_ipv4 { 8 } else { 7 })),
            Field::Fragment if is_ip => Some(
                u32::from(self.is(Packet::FRAGMENT)) + u32::from(self.is(Packet::LATER_FRAGMENT)),
            ),
            Field::TcpFlags if self.is(Packet::TCP) => Some(transport(13)),
            Field::TcpWindow if self.is(Packet::TCP) => Some(transport(14) << 8 | transport(15)),
            Field::IcmpType if self.is(Packet::ICMP) => {
                Some(transport(0) + if self.proto() == Proto::ICMP { 0 } else { ICMPV6_TYPES })
            }
            Field::State if is_ip => Some(self.state as u32),
            _ => None,
        }
    }
}

/// The rate above which traffic is suspect. A *load* is in its unit: packets, or bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold(pub Rate);

impl Threshold {
    pub fn per_second(self) -> f64 {
        match self.0 {
            Rate::Packets { count, seconds, .. } => count as f64 / seconds as f64,
            Rate::BitsPerSecond(bits) => bits as f64,
        }
    }

    pub fn load_of(self, packets: f64, bytes: f64) -> f64 {
        if matches!(self.0, Rate::BitsPerSecond(_)) { bytes * 8.0 } else { packets }
    }

    pub fn load<'a>(self, samples: impl IntoIterator<Item = &'a Sample>) -> f64 {
        samples.into_iter().map(|it| self.load_of(it.weight, it.bytes())).sum()
    }
}

pub(crate) fn packets(samples: &[&Sample]) -> f64 {
    samples.iter().map(|it| it.weight).sum()
}

/// The share of the packets for which something holds.
pub(crate) fn share(samples: &[&Sample], holds: impl Fn(&Sample) -> bool) -> f64 {
    samples.iter().filter(|it| holds(it)).map(|it| it.weight).sum::<f64>() / packets(samples)
}

/// The values that at least this share of the packets have, each with its share, the commonest first.
pub(crate) fn heavy_hitters<T: Copy + Ord + Hash>(
    samples: &[&Sample],
    least: f64,
    value: impl Fn(&Sample) -> Option<T>,
) -> Vec<(T, f64)> {
    let (mut counts, total) = (HashMap::<T, f64>::new(), packets(samples));
    for sample in samples {
        if let Some(value) = value(sample) {
            *counts.entry(value).or_default() += sample.weight;
        }
    }
    let shares = counts.into_iter().map(|(value, count)| (value, count / total));
    let mut heavy: Vec<_> = shares.filter(|it| it.1 >= least).collect();
    heavy.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    heavy
}
