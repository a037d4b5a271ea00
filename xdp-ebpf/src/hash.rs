//! Keyed hashes, so that a sender cannot aim its packets at one CPU or one limiter bucket.

use xdpd_abi::context::{Address, Context, Packet};
use xdpd_abi::hash::{of_address, spread};

use crate::parse::fields::Flow;
use crate::parse::headers::ether;
use crate::parse::tunnel;
use crate::sys::barriers::not_unrolled;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::constants;

/// Enough for MPLS in GRE in VXLAN, say.
const MAX_TUNNELS: u64 = 4;

/// `extra` separates different uses of one address, such as two limits.
#[inline(always)]
pub fn source(address: Address, extra: u64) -> u64 {
    of_address(address, extra, constants().secret)
}

/// Hashes the source address, or else the flow. A flow's hash is the same in both directions, and
/// for all fragments of a datagram. Use only the high bits.
#[inline(always)]
pub fn of_packet(packet: &impl Flow, by_source: bool) -> u32 {
    if by_source {
        return (source(packet.src(), 0) >> 32) as u32;
    }
    let (sport, dport) =
        if packet.is(Packet::FRAGMENT) { (0, 0) } else { (packet.sport(), packet.dport()) };
    let [key, factor, _] = constants().secret;
    // For IPv4 the low half is zero, and its term compiles to nothing.
    let endpoint = |address: Address, port: u64| {
        address.high ^ address.low.wrapping_mul(factor | 1).swap_bytes() ^ port ^ key
    };
    let both = endpoint(packet.src(), sport).wrapping_mul(endpoint(packet.dst(), dport));
    (spread(both) >> 32) as u32
}

global_fn! {
    /// Hashes the innermost readable packet. `ports` is the offset of the bitmap of tunnel ports.
    pub fn of_innermost as xdpd_inner_hash(frame: &Frame, context: &mut Context, ports, by_source) {
        if !on!(uses.tunnels) {
            return 0;
        }
        innermost(frame, context, ports, by_source != 0)
    }
}

#[inline(always)]
fn innermost(frame: &Frame, context: &mut Context, ports: u64, by_source: bool) -> u32 {
    context.inner = context.packet;
    let mut hash = of_packet(&context.inner, by_source);
    for _ in not_unrolled(MAX_TUNNELS) {
        let inner = tunnel::inner(frame, context, ports);
        let (offset, ether_type, packet) = (inner >> 16, inner as u16, &mut context.inner);
        if inner == 0 {
            break;
        }
        tunnel::parse(frame, packet, offset.into(), ether_type.into());
        // A truncated first fragment must still hash like its later fragments.
        if packet.is(Packet::MALFORMED) && !packet.is(Packet::FRAGMENT) {
            break;
        }
        // A layer such as MPLS in GRE has no addresses, so it keeps the outer hash.
        if packet.is(Packet::IP) || ether_type == ether::ETHERNET {
            hash = of_packet(packet, by_source);
        }
    }
    hash
}
