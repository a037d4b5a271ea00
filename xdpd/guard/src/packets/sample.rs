//! One sampled packet, and the values of its match fields.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::sampling::Sampled;
use xdpd_lists::Prefix;
use xdpd_policy::{FieldValue, Matchable, ParsedPacket, Proto, ip_address};

/// Only this many bytes of each payload are kept and searched.
pub const PAYLOAD_BYTES: usize = 16;
/// TCP's flags.
pub const SYN: u32 = 0x02;
pub const RST: u32 = 0x04;
pub const ACK: u32 = 0x10;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub packet: Packet,
    /// How many packets the sample stands for.
    pub weight: f64,
    pub outcome: Outcome,
    pub state: State,
    /// Whether the host replies from the destination UDP port, even through NAT without a socket.
    pub is_served: bool,
    /// Whether the packet completes a connection to one of the host's listeners.
    pub ends_handshake: bool,
    /// Whether its source is known. The guard fills this in.
    pub is_known: bool,
    /// Whether the packet has skipped a rule, as part of that rule's trickle.
    pub is_trickled: bool,
    /// The slot of the rule that has decided the packet.
    pub rule: Option<u32>,
    /// The interface's slot.
    pub interface: u16,
    pub(crate) payload: [u8; PAYLOAD_BYTES],
    pub(crate) payload_length: u8,
}

impl Sample {
    pub fn new(record: &Sampled, weight: f64) -> Self {
        Self::of_frame_start(record, record.frame.len(), weight)
    }

    /// Like `new`, if only `captured` bytes of the frame are known. The padding is not payload.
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
            is_known: false,
            is_trickled: trace.is_trickled != 0,
            rule: trace.rule.checked_sub(1),
            interface: trace.interface,
            payload: [0; _],
            payload_length: 0,
        };
        if let Some(range) = ParsedPacket::payload_range(packet) {
            // The frame is copied after its action. By then `forward:` may have pushed or popped a
            // VLAN tag, which moves the IP header away from where the parser saw it.
            let after_ip_start = range.start.saturating_sub(packet.network_offset.into());
            let rest = frame.get(network_offset(frame) + after_ip_start..).unwrap_or_default();
            let known = range.len().min(rest.len()).min(PAYLOAD_BYTES);
            sample.payload[..known].copy_from_slice(&rest[..known]);
            sample.payload_length = known as u8;
        }
        sample
    }

    /// Whether the packet has any of these traits, such as [`Packet::TCP`].
    pub fn is(&self, any_of: u32) -> bool {
        self.packet.traits & any_of != 0
    }

    pub fn proto(&self) -> Proto {
        Proto(self.packet.proto)
    }

    pub fn src(&self) -> Option<Prefix> {
        ip_address(self.packet.traits, self.packet.src)
    }

    pub fn dst(&self) -> Option<Prefix> {
        ip_address(self.packet.traits, self.packet.dst)
    }

    /// A TCP segment's sequence and acknowledgment number.
    pub fn tcp_numbers(&self) -> [u32; 2] {
        let [_, sequence, acknowledgment, _] = self.packet.transport_header;
        [sequence, acknowledgment].map(u32::from_be)
    }

    /// Whether it is a TCP segment whose flags among `mask` are exactly `flags`.
    pub fn has_flags(&self, mask: u32, flags: u32) -> bool {
        self.value(Field::TcpFlags).is_some_and(|own| own & mask == flags)
    }

    /// A key for the sender: its IPv4 address, or its IPv6 /64.
    pub fn sender(&self) -> u64 {
        self.packet.src.high
    }

    pub fn bytes(&self) -> f64 {
        self.weight * f64::from(self.packet.frame_length)
    }

    /// Whether the packet is one that rules can match, and is not part of an established exchange.
    pub fn is_unsolicited(&self) -> bool {
        self.is(Packet::IP)
            && !self.is(Packet::NEIGHBOR | Packet::MALFORMED)
            && matches!(self.state, State::Unknown | State::Listening)
    }

    pub fn is_first_fragment(&self) -> bool {
        self.is(Packet::FRAGMENT) && !self.is(Packet::LATER_FRAGMENT)
    }

    /// The start of the payload, up to [`PAYLOAD_BYTES`].
    pub fn payload(&self) -> &[u8] {
        &self.payload[..self.payload_length.into()]
    }

    /// The sample as input for `Match::holds`. A sample keeps no MAC addresses or receive queue.
    pub fn parsed(&self) -> ParsedPacket<'_> {
        let Self { ref packet, state, is_known, .. } = *self;
        ParsedPacket {
            packet,
            state,
            is_known,
            payload: self.payload(),
            macs: None,
            rx_queue: None,
        }
    }

    /// Returns the value of a numeric field, or `None` if the packet lacks the field.
    pub fn value(&self, field: Field) -> Option<u32> {
        if let FieldValue::Number(number) = self.parsed().value(field) {
            Some(number)
        } else {
            None
        }
    }
}

/// The length of a sampled frame, after any change of its VLAN tag.
pub fn frame_length(Sampled { packet, frame, .. }: &Sampled) -> usize {
    (packet.frame_length as usize + network_offset(frame))
        .saturating_sub(packet.network_offset.into())
}

/// Returns the offset at which a frame's Ethernet header and VLAN tags end.
fn network_offset(frame: &[u8]) -> usize {
    let words = frame.get(12..).unwrap_or_default().chunks(4);
    14 + 4 * words.take_while(|word| matches!(word, [0x81, 0x00, ..] | [0x88, 0xA8, ..])).count()
}

/// Whether the samples come from at least this many senders.
pub fn has_senders(samples: &[&Sample], count: usize) -> bool {
    samples.iter().map(|sample| sample.sender()).unique().nth(count - 1).is_some()
}

/// Whether the samples go to at least this many addresses.
pub fn has_destinations(samples: &[&Sample], count: usize) -> bool {
    samples.iter().map(|sample| sample.dst()).unique().nth(count - 1).is_some()
}

pub fn packets(samples: &[&Sample]) -> f64 {
    samples.iter().map(|sample| sample.weight).sum()
}

/// Returns the share of the packets for which `holds` is true.
pub fn share(samples: &[&Sample], holds: impl Fn(&Sample) -> bool) -> f64 {
    samples.iter().filter(|sample| holds(sample)).map(|sample| sample.weight).sum::<f64>()
        / packets(samples)
}

/// Returns each value that has at least `min_share` of the packets, with its share, largest first.
pub fn heavy_hitters<T: Copy + Ord + Hash>(
    samples: &[&Sample],
    min_share: f64,
    value: impl Fn(&Sample) -> Option<T>,
) -> Vec<(T, f64)> {
    let (mut counts, total) = (HashMap::<T, f64>::new(), packets(samples));
    for sample in samples {
        if let Some(value) = value(sample) {
            *counts.entry(value).or_default() += sample.weight;
        }
    }
    let shares = counts.into_iter().map(|(value, count)| (value, count / total));
    let mut heavy: Vec<_> = shares.filter(|hitter| hitter.1 >= min_share).collect();
    heavy.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    heavy
}
