//! Matches packets against rules in user space, with the same results as the datapath.
//!
//! It covers the rules' matches only. Bans, limits and an interface's own actions are left out.

use std::ops::Range;

use itertools::Itertools;
use xdpd_abi::context::{Address, Packet};
use xdpd_abi::fields::{FIELDS, Field, ICMPV6_TYPES, NO_BYTE, NO_SHORT};
use xdpd_abi::inspection::State;
use xdpd_lists::{Family, Prefix};

use crate::rule::criteria::{Criterion, Group};
use crate::values::prefixes::container;
use crate::{DeviceName, Mac, Match, Pattern, Payload, Policy, Proto, Rule, Sets};

/// The value that one packet has in one match field.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum FieldValue<'a> {
    /// The packet lacks the field's header. No match on the field holds, not even one with `!`.
    #[default]
    Absent,
    /// Numbered as in [`xdpd_abi::fields`]. For example, an ICMPv6 type has [`ICMPV6_TYPES`] added.
    Number(u32),
    /// One IP address, or a MAC address from [`Mac::as_prefix`].
    Address(Prefix),
    /// The bytes after the TCP, UDP or ICMP header. There may be none.
    Payload(&'a [u8]),
}

/// A packet as the matcher sees it.
pub trait Matchable {
    fn value(&self, field: Field) -> FieldValue<'_>;

    /// A malformed packet matches no rule. It gets its interface's `malformed` action.
    fn is_malformed(&self) -> bool {
        false
    }
}

/// A packet that is described field by field. Every field is absent until it is set.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlainPacket<'a>([FieldValue<'a>; FIELDS]);

impl<'a> PlainPacket<'a> {
    pub fn with(mut self, field: Field, value: FieldValue<'a>) -> Self {
        self.0[field as usize] = value;
        self
    }
}

impl Matchable for PlainPacket<'_> {
    fn value(&self, field: Field) -> FieldValue<'_> {
        self.0[field as usize]
    }
}

/// A packet that the eBPF parser has read. Each match field is computed on demand.
#[derive(Clone, Copy, Debug)]
pub struct ParsedPacket<'a> {
    pub packet: &'a Packet,
    pub state: State,
    pub is_known: bool,
    /// The bytes at [`ParsedPacket::payload_range`], as far as they are known.
    pub payload: &'a [u8],
    /// The destination and the source MAC address, if they are known.
    pub macs: Option<[Mac; 2]>,
    pub rx_queue: Option<u16>,
}

impl<'a> ParsedPacket<'a> {
    /// `frame` is the frame that `packet` was parsed from, before any rewrite. The source
    /// is taken to be a stranger.
    pub fn new(packet: &'a Packet, frame: &'a [u8], state: State, rx_queue: u16) -> Self {
        let Range { start, end } = Self::payload_range(packet).unwrap_or_default();
        let payload = frame.get(start..end.min(frame.len())).unwrap_or_default();
        let macs = frame.as_chunks().0.first_chunk().map(|macs| macs.map(Mac));
        Self { packet, state, is_known: false, payload, macs, rx_queue: Some(rx_queue) }
    }

    /// Returns where the payload lies in the frame, or `None` without a TCP, UDP or ICMP header.
    pub fn payload_range(packet: &Packet) -> Option<Range<usize>> {
        let is_udp = packet.proto == Proto::UDP.0 && packet.sport != NO_SHORT;
        let header_length = match packet.traits & (Packet::TCP | Packet::ICMP) {
            // Like the datapath, treat a data offset below 5 words as 5.
            Packet::TCP => 4 * (byte(&packet.transport_header, 12) >> 4).max(5) as usize,
            0 if !is_udp => return None,
            _ => 8,
        };
        let start = packet.transport_offset as usize;
        Some(start + header_length..start + usize::from(packet.transport_length))
    }
}

/// Converts the parser's form of a source or destination. `None` if `traits` show no IP header.
pub fn ip_address(traits: u32, Address { high, low }: Address) -> Option<Prefix> {
    let family = match traits & Packet::IP {
        Packet::IPV4 => Family::V4,
        Packet::IPV6 => Family::V6,
        _ => return None,
    };
    Some(Prefix::from_bits(family, u128::from(high) << 64 | u128::from(low), u8::MAX))
}

/// Reads one byte of a header that the parser has copied from the wire.
fn byte(header: &[u32; 4], offset: usize) -> u32 {
    header[offset / 4].to_ne_bytes()[offset % 4].into()
}

/// Must give the same results as `value` in xdp-ebpf/src/parse/fields.rs.
impl Matchable for ParsedPacket<'_> {
    #[inline]
    fn value(&self, field: Field) -> FieldValue<'_> {
        use FieldValue::{Absent, Number};
        let packet = self.packet;
        let is = |any_of: u32| packet.traits & any_of != 0;
        let ip = |offset| byte(&packet.ip_header, offset);
        let transport = |offset| byte(&packet.transport_header, offset);
        let unless =
            |absent: u32, number: u32| if number == absent { Absent } else { Number(number) };
        let address = |address: Option<Prefix>| address.map_or(Absent, FieldValue::Address);
        match field {
            Field::RxQueue => self.rx_queue.map_or(Absent, |queue| Number(queue.into())),
            Field::SrcMac => address(self.macs.map(|[_, src]| src.as_prefix())),
            Field::DstMac => address(self.macs.map(|[dst, _]| dst.as_prefix())),
            Field::Vlan => unless(NO_SHORT, packet.vlan),
            Field::EtherType => unless(NO_SHORT, packet.ether_type),
            _ if !is(Packet::IP) => Absent,
            Field::Src => address(ip_address(packet.traits, packet.src)),
            Field::Dst => address(ip_address(packet.traits, packet.dst)),
            Field::Proto => unless(NO_BYTE, packet.proto),
            Field::Dscp if is(Packet::IPV4) => Number(ip(1) >> 2),
            Field::Dscp => Number((ip(0) << 8 | ip(1)) >> 6 & 0x3F),
            Field::Length if is(Packet::IPV4) => Number(ip(2) << 8 | ip(3)),
            Field::Length => Number(((ip(4) << 8 | ip(5)) + 40).min(0xFFFF)),
            Field::HopLimit => Number(ip(if is(Packet::IPV4) { 8 } else { 7 })),
            Field::Fragment => {
                Number(u32::from(is(Packet::FRAGMENT)) + u32::from(is(Packet::LATER_FRAGMENT)))
            }
            Field::Sport => unless(NO_SHORT, packet.sport),
            Field::Dport => unless(NO_SHORT, packet.dport),
            Field::TcpFlags | Field::TcpWindow if !is(Packet::TCP) => Absent,
            Field::TcpFlags => Number(transport(13)),
            Field::TcpWindow => Number(transport(14) << 8 | transport(15)),
            Field::IcmpType | Field::IcmpCode if !is(Packet::ICMP) => Absent,
            Field::IcmpType if packet.proto == Proto::ICMP.0 => Number(transport(0)),
            Field::IcmpType => Number(transport(0) + ICMPV6_TYPES),
            Field::IcmpCode => Number(transport(1)),
            Field::Payload if Self::payload_range(packet).is_none() => Absent,
            Field::Payload => FieldValue::Payload(self.payload),
            Field::State => Number(self.state as u32),
            Field::Known => Number(self.is_known.into()),
        }
    }

    fn is_malformed(&self) -> bool {
        self.packet.traits & Packet::MALFORMED != 0
    }
}

impl Match {
    #[inline]
    pub fn holds(&self, packet: &impl Matchable, sets: &Sets) -> bool {
        match (self.criterion(), packet.value(self.field())) {
            _ if packet.is_malformed() => false,
            (numbers, FieldValue::Number(number)) => numbers.accepts(number),
            (Criterion::Addresses(any, except), FieldValue::Address(address)) => {
                is_in_group(address, any, sets) && !is_in_group(address, except, sets)
            }
            (Criterion::Payloads(any, except), FieldValue::Payload(bytes)) => {
                let is_there =
                    |Payload(all): &Payload| all.iter().all(|one| has_pattern(bytes, one));
                (any.is_empty() || any.iter().any(is_there)) && !except.iter().any(is_there)
            }
            _ => false,
        }
    }
}

fn is_in_group(address: Prefix, group: &Group, sets: &Sets) -> bool {
    let mut named = group.sets.iter().filter_map(|name| sets.get(name));
    container(&group.prefixes, address).is_some()
        || named
            .any(|set| set.container(address).is_some() && set.exclusion(address, sets).is_none())
}

fn has_pattern(payload: &[u8], Pattern { offset, bytes, mask }: &Pattern) -> bool {
    let found = payload.get(usize::from(*offset)..).and_then(|rest| rest.get(..bytes.len()));
    found.is_some_and(|found| (0..bytes.len()).all(|i| (found[i] ^ bytes[i]) & mask[i] == 0))
}

impl Rule {
    /// Whether all of the rule's matches hold. For its `interfaces`, see [`Policy::applies`].
    pub fn holds(&self, packet: &impl Matchable, sets: &Sets) -> bool {
        !packet.is_malformed() && self.matches.iter().all(|condition| condition.holds(packet, sets))
    }
}

impl Policy {
    /// Returns the matching rules in order, up to and including the first that is not `continue`.
    pub fn matching_rules(
        &self,
        packet: &impl Matchable,
        interface: &DeviceName,
        sets: &Sets,
    ) -> impl Iterator<Item = &Rule> {
        let matching = self.rules_on(interface).filter(|rule| rule.holds(packet, sets));
        matching.take_while_inclusive(|rule| rule.action.continues())
    }

    /// Returns the rule that decides a packet's action: the first match that is not `continue`.
    pub fn first_match(
        &self,
        packet: &impl Matchable,
        interface: &DeviceName,
        sets: &Sets,
    ) -> Option<&Rule> {
        self.matching_rules(packet, interface, sets).find(|rule| !rule.action.continues())
    }
}
