//! What the kinds of reply have in common.

use xdpd_abi::context::{Address, Packet};

use crate::parse::fields::Flow;
use crate::sys::frame::Frame;

/// Whether both addresses are unicast. Otherwise many hosts could reply, or get the reply.
#[inline(always)]
pub fn is_unicast(frame: &Frame, packet: &Packet) -> bool {
    let is_single = |Address { high, .. }| match packet.is(Packet::IPV4) {
        true => !matches!(high >> 56, 0 | 127 | 224..),
        // The unspecified address and the loopback address both start with 64 zero bits.
        false => high != 0 && high >> 56 != 0xFF,
    };
    let macs = frame.get::<[u8; 12]>(0);
    macs.is_some_and(|macs| (macs[0] | macs[6]) & 1 == 0)
        && is_single(packet.src)
        && is_single(packet.dst)
}

/// The first 16 bytes of a TCP header back to the packet's sender. `length` includes the options.
#[inline(always)]
pub fn tcp_header(
    packet: &Packet,
    numbers: [u32; 2],
    flags: u8,
    window: u32,
    length: u32,
) -> [u32; 4] {
    let (ports, rest) = (packet.dport << 16 | packet.sport, length << 26 | u32::from(flags) << 16);
    [ports, numbers[0], numbers[1], rest | window].map(u32::to_be)
}
