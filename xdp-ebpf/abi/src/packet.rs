//! The fields of a parsed frame.

use bytemuck::{Pod, Zeroable};

/// An address as a left-aligned 128-bit number. IPv4 takes the top 32 bits of `high`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl Address {
    #[inline(always)]
    pub fn v4(wire: u32) -> Self {
        Self { high: u64::from(wire).swap_bytes(), low: 0 }
    }

    #[inline(always)]
    pub fn v6([high, low]: [u64; 2]) -> Self {
        Self { high: u64::from_be(high), low: u64::from_be(low) }
    }
}

/// A parsed frame. It holds no pointer, so it is the same for an XDP buffer and for an skb. A field
/// that the frame lacks is `NO_BYTE` or `NO_SHORT`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Packet {
    /// A frame that is not IP has its MAC addresses here, so that it can be hashed.
    pub src: Address,
    pub dst: Address,
    /// Flags such as [`Packet::IPV4`].
    pub traits: u32,
    /// The length of all the frame's buffers. The caller sets it before parsing.
    pub frame_length: u32,
    /// Where the transport header starts or, in a frame that is not IP, where the VLAN tags end.
    pub transport_offset: u32,
    /// Where the IP header starts, and the length of the transport header plus the payload.
    pub network_offset: u16,
    pub transport_length: u16,
    /// Valid only in a fragment.
    pub fragment_id: u32,
    pub vlan: u32,
    pub ether_type: u32,
    /// The protocol after the extension headers.
    pub proto: u32,
    pub sport: u32,
    pub dport: u32,
    /// The start of the IP header and of the TCP or ICMP header, as on the wire. A zero length in
    /// the IP header, as with BIG TCP, is replaced by the real length.
    pub ip_header: [u32; 4],
    pub transport_header: [u32; 4],
}

impl Packet {
    /// The source address could be read. The rest of the header may still be malformed.
    pub const IPV4: u32 = 1;
    pub const IPV6: u32 = 2;
    pub const IP: u32 = Self::IPV4 | Self::IPV6;
    pub const FRAGMENT: u32 = 4;
    /// ARP, neighbour discovery, MLD or LACP.
    pub const NEIGHBOR: u32 = 8;
    /// The packet has a TCP or an ICMP header. A later fragment has neither.
    pub const TCP: u32 = 16;
    pub const ICMP: u32 = 32;
    /// Any fragment but the first.
    pub const LATER_FRAGMENT: u32 = 64;
    /// Parsing stopped early. The other fields hold what was read until then.
    pub const MALFORMED: u32 = 128;
}
