//! Finds the packet inside a tunnel.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::fields::Field;
use xdpd_abi::tables::{GENEVE_PORT, GTP_U_PORT, Selector};

use super::fields::Flow;
use super::full;
use super::headers::{ether, proto};
use crate::sys::buffer::Buffer;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::Bank;

const MAX_LABELS: usize = 8;
const MAX_GTP_EXTENSIONS: usize = 4;

/// Where the inner packet starts, and its Ethernet type.
type Inner = (u64, u16);

/// A quick test, so most packets skip a call. `ports` is the offset of the tunnel ports' bitmap.
#[inline(always)]
pub fn may_be_tunnel(packet: &impl Flow, bank: Bank, ports: u64) -> bool {
    let protocol = packet.proto();
    if protocol == u64::from(proto::UDP) {
        let port = packet.dport();
        return bank.at::<u8>(ports + port / 8) >> (port % 8) & 1 != 0;
    }
    protocol != u64::from(proto::TCP)
}

global_fn! {
    /// Finds the packet inside `context.inner`. Returns `offset << 16 | ether_type`, or zero.
    pub fn inner as xdpd_tunnel(frame: &Frame, context: &mut Context, ports) {
        if !on!(uses.tunnels) {
            return 0;
        }
        let found = find(frame, &context.inner, Bank::of(Selector(context.selector)), ports);
        found.map_or(0, |(offset, ether_type)| (offset as u32) << 16 | u32::from(ether_type))
    }
}

global_fn! {
    /// Parses the packet that [`inner`] has found, or one that an ICMP error quotes.
    pub fn parse as xdpd_parse_inner(frame: &Frame, packet: &mut Packet, offset, ether_type) {
        if on!(uses.tunnels) || on!(uses.fields[Field::State as usize]) {
            full::parse(frame, packet, offset, ether_type as u16);
        }
        0
    }
}

#[inline(always)]
fn find(frame: &Frame, packet: &Packet, bank: Bank, ports: u64) -> Option<Inner> {
    let at = u64::from(packet.transport_offset & 0xFFFF);
    // A later fragment has no inner header, and all fragments have to hash alike.
    if packet.is(Packet::FRAGMENT) || !may_be_tunnel(packet, bank, ports) {
        return None;
    }
    if !packet.is(Packet::IP) {
        return match (packet.ether_type as u16).to_be() {
            ether::PPPOE => pppoe(frame, at),
            ether::MPLS | ether::MPLS_MULTICAST => mpls(frame, at),
            _ => None,
        };
    }
    match (packet.proto as u8, packet.dport as u16) {
        (proto::IPV4, _) => Some((at, ether::IPV4)),
        (proto::IPV6, _) => Some((at, ether::IPV6)),
        (proto::GRE, _) => gre(frame, at),
        (proto::UDP, GENEVE_PORT) => geneve(frame, at + 8),
        (proto::UDP, GTP_U_PORT) => gtp(frame, at + 8),
        (proto::UDP, _) => vxlan(frame, at + 8),
        _ => None,
    }
}

#[inline(always)]
fn pppoe(frame: &Frame, at: u64) -> Option<Inner> {
    match u16::from_be(frame.read(at + 6)?) {
        0x0021 => Some((at + 8, ether::IPV4)),
        0x0057 => Some((at + 8, ether::IPV6)),
        _ => None,
    }
}

/// MPLS and GTP do not name their payload, so go by the IP version in its first four bits.
#[inline(always)]
fn by_version(frame: &Frame, at: u64) -> Option<Inner> {
    match frame.read::<u8>(at)? >> 4 {
        4 => Some((at, ether::IPV4)),
        6 => Some((at, ether::IPV6)),
        _ => None,
    }
}

#[inline(always)]
fn mpls(frame: &Frame, mut at: u64) -> Option<Inner> {
    for _ in 0..MAX_LABELS {
        let [_, _, is_last, _, next]: [u8; 5] = frame.read(at)?;
        at += 4;
        if is_last & 1 != 0 {
            // A zero nibble starts the control word of an Ethernet pseudowire.
            return if next >> 4 == 0 {
                Some((at + 4, ether::ETHERNET))
            } else {
                by_version(frame, at)
            };
        }
    }
    None
}

#[inline(always)]
fn gre(frame: &Frame, at: u64) -> Option<Inner> {
    const CHECKSUM: u16 = 0x8000;
    const KEY: u16 = 0x2000;
    const SEQUENCE: u16 = 0x1000;
    let [flags, ether_type]: [u16; 2] = frame.read(at)?;
    let flags = u16::from_be(flags);
    if flags & !(CHECKSUM | KEY | SEQUENCE) != 0 {
        return None;
    }
    let sequence = u64::from(flags >> 12 & 1);
    let at = at + 4 * (1 + u64::from(flags >> 15) + u64::from(flags >> 13 & 1) + sequence);
    Some(match ether_type {
        // Type II has a header and a sequence number. Type I has neither.
        ether::ERSPAN => (at + 8 * sequence, ether::ETHERNET),
        ether::ERSPAN_3 => {
            (at + 12 + 8 * u64::from(frame.read::<u8>(at + 11)? & 1), ether::ETHERNET)
        }
        _ => (at, ether_type),
    })
}

#[inline(always)]
fn vxlan(frame: &Frame, at: u64) -> Option<Inner> {
    const HAS_NETWORK_ID: u8 = 0x08;
    (frame.read::<u8>(at)? & HAS_NETWORK_ID != 0).then_some((at + 8, ether::ETHERNET))
}

#[inline(always)]
fn geneve(frame: &Frame, at: u64) -> Option<Inner> {
    let [start, ether_type]: [u16; 2] = frame.read(at)?;
    let [version_and_options, _] = start.to_ne_bytes();
    (version_and_options >> 6 == 0)
        .then_some((at + 8 + 4 * u64::from(version_and_options), ether_type))
}

#[inline(always)]
fn gtp(frame: &Frame, mut at: u64) -> Option<Inner> {
    const VERSION_1: u8 = 0x30;
    const HAS_EXTENSION: u8 = 0x04;
    const USER_DATA: u8 = 0xFF;
    let [flags, message]: [u8; 2] = frame.read(at)?;
    if flags & 0xF0 != VERSION_1 || message != USER_DATA {
        return None;
    }
    at += if flags & 0x07 != 0 { 12 } else { 8 };
    if flags & HAS_EXTENSION == 0 {
        return by_version(frame, at);
    }
    for _ in 0..=MAX_GTP_EXTENSIONS {
        // Each header ends with the next one's type, and starts with its own length.
        let [next, length]: [u8; 2] = frame.copy(at - 1)?;
        if next == 0 {
            return by_version(frame, at);
        }
        at += 4 * u64::from(length);
    }
    None
}
