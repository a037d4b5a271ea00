//! Keyed hashes, so that a sender cannot aim its packets at one CPU or one limiter bucket.

use crate::parse::headers::ether;
use crate::parse::{Address, Packet, any, tunnel};
use crate::sys::calls::separately;
use crate::sys::frame::Frame;
use crate::sys::settings::on;
use crate::sys::tables::Tables;

/// Enough for MPLS in GRE in VXLAN, say.
const MAX_TUNNELS: usize = 4;

/// Spreads every input bit over the high half, and the high half over the low.
#[inline(always)]
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    value ^ value >> 29
}

/// `extra` is a port, or whatever else tells two users of one address apart.
#[inline(always)]
fn endpoint(tables: Tables, address: Address, extra: u64) -> u64 {
    let [first, second, third] = tables.header().secret;
    mix(address.high ^ first ^ (address.low ^ second).wrapping_mul(third | 1).swap_bytes() ^ extra)
}

#[inline(always)]
pub fn source(tables: Tables, address: Address, extra: u64) -> u64 {
    mix(endpoint(tables, address, extra).wrapping_add(tables.header().secret[1]))
}

/// A flow's is the same in both directions, and for all fragments of a datagram.
#[inline(always)]
pub fn of_packet(tables: Tables, packet: &Packet, by_source: bool) -> u32 {
    if by_source {
        return (source(tables, packet.src, 0) >> 32) as u32;
    }
    let (sport, dport) =
        if packet.is(Packet::FRAGMENT) { (0, 0) } else { (packet.sport, packet.dport) };
    let both =
        endpoint(tables, packet.src, sport).wrapping_add(endpoint(tables, packet.dst, dport));
    (mix(both) >> 32) as u32
}

separately! {
    /// Hashes the innermost packet that can be read, and leaves that one in `packet`.
    pub fn of_innermost as xdpd_inner_hash(frame, packet: &mut Packet, ports, by_source) {
        if !on!(uses.tunnels) {
            return 0;
        }
        Tables::get().map_or(0, |tables| innermost(tables, frame, packet, ports, by_source != 0))
    }
}

#[inline(always)]
fn innermost(
    tables: Tables,
    frame: Frame,
    packet: &mut Packet,
    ports: u64,
    by_source: bool,
) -> u32 {
    let mut hash = of_packet(tables, packet, by_source);
    for _ in 0..MAX_TUNNELS {
        let inner = tunnel::inner(frame, packet, ports);
        let (offset, ether_type) = (inner >> 16, inner as u16);
        if inner == 0 {
            break;
        }
        // A first fragment that is cut short must still go where its later ones do.
        if any::parse(frame, packet, offset.into(), ether_type.into()) == 0
            && !packet.is(Packet::FRAGMENT)
        {
            break;
        }
        // Something like MPLS in GRE has no addresses of its own.
        if packet.is(Packet::IP) || ether_type == ether::ETHERNET {
            hash = of_packet(tables, packet, by_source);
        }
    }
    hash
}
