//! Keyed hashes, so that a sender cannot aim its packets at one CPU or one limiter bucket.

use crate::parse::{Address, Packet, Traits, macs};
use crate::sys::frame::Frame;
use crate::sys::tables::Tables;

const ODD: u64 = 0x9E37_79B9_7F4A_7C15;

/// Spreads every input bit over the high half, and the high half over the low.
#[inline(always)]
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 32).wrapping_mul(ODD);
    value ^ value >> 29
}

/// `extra` is a port, or whatever else tells two users of one address apart.
#[inline(always)]
pub fn endpoint(tables: Tables, address: Address, extra: u64) -> u64 {
    let [first, second, _] = tables.header().secret;
    mix(mix(mix(address.high ^ first) ^ address.low ^ second) ^ extra)
}

/// The same for both directions of a flow, and for all fragments of a datagram.
#[inline(always)]
pub fn flow(tables: Tables, frame: Frame, packet: &Packet) -> u64 {
    let (src, dst) = addresses(frame, packet);
    let (sport, dport) = match packet.traits.any(Traits::FRAGMENT) {
        true => (0, 0),
        false => (packet.sport, packet.dport),
    };
    let both = endpoint(tables, src, sport).wrapping_add(endpoint(tables, dst, dport));
    mix(both ^ tables.header().secret[2])
}

#[inline(always)]
pub fn source(tables: Tables, frame: Frame, packet: &Packet) -> u64 {
    endpoint(tables, addresses(frame, packet).0, 0)
}

/// A frame that is not IP has only its MAC addresses to go by.
#[inline(always)]
fn addresses(frame: Frame, packet: &Packet) -> (Address, Address) {
    if packet.traits.any(Traits::IPV4 | Traits::IPV6) {
        return (packet.src, packet.dst);
    }
    let (src, dst) = macs(frame);
    (Address { high: src, low: 0 }, Address { high: dst, low: 0 })
}
