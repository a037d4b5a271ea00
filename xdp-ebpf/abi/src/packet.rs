//! The fields of a parsed frame.

use bytemuck::{Pod, Zeroable};

/// An address at the top of 128 bits.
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

/// A parsed frame. It holds no pointer, so it is the same for an XDP buffer and for an skb. A
/// number that the frame lacks is `NO_BYTE` or `NO_SHORT`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Packet {
    /// A frame that is not IP has its MAC addresses here, to be hashed.
    pub src: Address,
    pub dst: Address,
    /// The constants below.
    pub traits: u32,
    /// Of all the frame's buffers. The parser is given this.
    pub frame_length: u32,
    /// Where the transport header starts; in a frame that is not IP, what follows the tags.
    pub transport_offset: u32,
    /// Where the IP header starts, and how much the IP packet has from its transport header on.
    pub network_offset: u16,
    pub transport_length: u16,
    /// Only a fragment has one.
    pub fragment_id: u32,
    pub vlan: u32,
    pub ether_type: u32,
    /// The protocol after the extension headers.
    pub proto: u32,
    pub sport: u32,
    pub dport: u32,
    /// The start of the IP header, and of a TCP or ICMP header, as they are on the wire. A length that
    /// the IP header leaves unstated is filled in.
    pub ip_header: [u32; 4],
    pub transport_header: [u32; 4],
}

impl Packet {
    /// The source could be read. The rest of the header may still be malformed.
    pub const IPV4: u32 = 1;
    pub const IPV6: u32 = 2;
    pub const IP: u32 = Self::IPV4 | Self::IPV6;
    pub const FRAGMENT: u32 = 4;
    /// ARP, neighbour discovery, MLD or LACP.
    pub const NEIGHBOR: u32 = 8;
    /// It has that header, which a later fragment does not.
    pub const TCP: u32 = 16;
    pub const ICMP: u32 = 32;
    /// Any fragment but the first.
    pub const LATER_FRAGMENT: u32 = 64;
    /// The other fields hold what could be read.
    pub const MALFORMED: u32 = 128;
}
