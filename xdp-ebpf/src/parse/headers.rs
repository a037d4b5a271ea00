//! Headers as they are on the wire, as far as xdpd reads them.

use bytemuck::{Pod, Zeroable};

use crate::sys::buffer::Buffer;

/// Ethernet types, in network order.
pub mod ether {
    pub const IPV4: u16 = 0x0800_u16.to_be();
    pub const ARP: u16 = 0x0806_u16.to_be();
    pub const ERSPAN_3: u16 = 0x22EB_u16.to_be();
    /// What follows is a whole Ethernet frame.
    pub const ETHERNET: u16 = 0x6558_u16.to_be();
    pub const VLAN: u16 = 0x8100_u16.to_be();
    pub const IPV6: u16 = 0x86DD_u16.to_be();
    pub const SLOW_PROTOCOLS: u16 = 0x8809_u16.to_be();
    pub const MPLS: u16 = 0x8847_u16.to_be();
    pub const MPLS_MULTICAST: u16 = 0x8848_u16.to_be();
    pub const PPPOE: u16 = 0x8864_u16.to_be();
    pub const SERVICE_VLAN: u16 = 0x88A8_u16.to_be();
    pub const ERSPAN: u16 = 0x88BE_u16.to_be();

    #[inline(always)]
    pub fn is_tag(ether_type: u16) -> bool {
        ether_type == VLAN || ether_type == SERVICE_VLAN
    }
}

pub mod proto {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const IPV4: u8 = 4;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const IPV6: u8 = 41;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const GRE: u8 = 47;
    pub const AUTHENTICATION: u8 = 51;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
    pub const SCTP: u8 = 132;

    /// Whether `kind` is an IPv6 extension header.
    #[inline(always)]
    pub fn is_extension(kind: u8) -> bool {
        matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
    }
}

/// TCP's flags.
pub mod flag {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    /// The flags that decide what kind of segment it is.
    pub const CONTROL: u8 = FIN | SYN | RST | ACK;
}

/// The kinds of TCP's options.
pub mod option {
    pub const END: u8 = 0;
    pub const NOP: u8 = 1;
    pub const MSS: u8 = 2;
    pub const SCALE: u8 = 3;
    pub const SACK: u8 = 4;
    pub const TIMESTAMP: u8 = 8;
}

pub const DNS_PORT: u32 = 53;

pub const ETHERNET_LENGTH: u64 = 14;
/// The length of a UDP header, and of an ICMP header.
pub const SHORT_HEADER: u64 = 8;
/// Ethernet pads shorter frames to this length.
pub const MIN_FRAME: u64 = 60;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tag {
    pub control: u16,
    pub ether_type: u16,
}

impl Tag {
    #[inline(always)]
    pub fn id(self) -> u32 {
        (u16::from_be(self.control) & 0xFFF).into()
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4 {
    pub version_and_length: u8,
    pub service: u8,
    pub total_length: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub proto: u8,
    pub checksum: u16,
    pub src: u32,
    pub dst: u32,
}

impl Ipv4 {
    pub const WITHOUT_OPTIONS: u8 = 0x45;

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.fragment & 0x3FFF_u16.to_be() != 0
    }

    #[inline(always)]
    pub fn is_later_fragment(&self) -> bool {
        self.fragment & 0x1FFF_u16.to_be() != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    /// This word also holds the traffic class and the flow label.
    pub version: u32,
    pub payload_length: u16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub src: [u64; 2],
    pub dst: [u64; 2],
}

impl Ipv6 {
    #[inline(always)]
    pub fn has_valid_version(&self) -> bool {
        self.version & 0xF000_0000_u32.to_be() == 0x6000_0000_u32.to_be()
    }

    /// The value of the match field `length`, which includes this header.
    #[inline(always)]
    pub fn length(&self) -> u32 {
        (u32::from(u16::from_be(self.payload_length)) + 40).min(0xFFFF)
    }
}

/// The start of any extension header. Only a fragment header has the last two fields.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Extension {
    pub next_header: u8,
    pub length: u8,
    pub fragment: u16,
    pub id: u32,
}

/// These methods are valid only for a fragment header.
impl Extension {
    /// False for an atomic fragment, with offset zero and no more to follow (RFC 6946).
    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.fragment & 0xFFF9_u16.to_be() != 0
    }

    #[inline(always)]
    pub fn is_later(&self) -> bool {
        self.fragment & 0xFFF8_u16.to_be() != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ports {
    pub src: u16,
    pub dst: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tcp {
    pub ports: Ports,
    pub numbers: [u16; 4],
    pub data_offset: u8,
    pub flags: u8,
    pub window: u16,
}

impl Tcp {
    /// Whether the header, options included, fits into `length` bytes.
    #[inline(always)]
    pub fn fits(&self, length: u64) -> bool {
        length >= 20 && length >= u64::from(self.data_offset >> 4) * 4
    }

    #[inline(always)]
    pub fn length(&self) -> u64 {
        u64::from(self.data_offset >> 4).max(5) * 4
    }
}

/// One carry fold of a ones' complement sum.
#[inline(always)]
pub fn folded(sum: u64) -> u64 {
    (sum & 0xFFFF) + (sum >> 16)
}

/// The source and destination MAC of the Ethernet header at an offset, each at the top of a word.
#[inline(always)]
pub fn macs(buffer: &impl Buffer, offset: u64) -> (u64, u64) {
    let words: [u32; 3] = buffer.read(offset).unwrap_or_default();
    let [first, second, third] = words.map(|word| u64::from(u32::from_be(word)));
    (second << 48 | third << 16, first << 32 | (second >> 16) << 16)
}

/// Swaps two adjacent MAC addresses. It works on whole words, to keep stack accesses aligned.
#[inline(always)]
pub fn swapped([a, b, c]: [u32; 3]) -> [u32; 3] {
    [b >> 16 | c << 16, c >> 16 | a << 16, a >> 16 | b << 16]
}
