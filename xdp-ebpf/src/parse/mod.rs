//! Finds the fields that rules match.

pub mod any;
pub mod headers;
pub mod plain;
pub mod tunnel;

use bytemuck::{Pod, Zeroable};

use xdpd_abi::observe::Record;

use crate::sys::frame::Frame;

/// An address at the top of 128 bits.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl Address {
    #[inline(always)]
    fn v4(wire: u32) -> Self {
        Self { high: u64::from(wire).swap_bytes(), low: 0 }
    }

    #[inline(always)]
    fn v6([high, low]: [u64; 2]) -> Self {
        Self { high: u64::from_be(high), low: u64::from_be(low) }
    }
}

/// What rules and actions ask of a packet. A field that it lacks is `NO_BYTE` or `NO_SHORT`.
pub trait Fields {
    /// Takes [`Packet`]'s constants.
    fn is(&self, any_of: u64) -> bool;
    fn is_malformed(&self) -> bool;
    fn src(&self) -> Address;
    fn dst(&self) -> Address;
    fn proto(&self) -> u64;
    fn sport(&self) -> u64;
    fn dport(&self) -> u64;
    fn vlan(&self) -> u64;
    fn ether_type(&self) -> u64;
    fn length(&self) -> u64;
    fn hop_limit(&self) -> u64;
    fn tcp_flags(&self) -> u64;
    fn icmp_type(&self) -> u64;
    fn trail(&mut self) -> &mut u64;
    /// For a separate function, which cannot be given an address in the frame. None of them reads
    /// the rare fields of an IP packet.
    fn copied(&mut self) -> &mut Packet;

    #[inline(always)]
    fn note(&mut self, note: u32) {
        *self.trail() |= u64::from(note) << 32;
    }
}

/// The fields of any frame, copied out of it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Packet {
    /// The constants below.
    pub traits: u64,
    /// A frame that is not IP has its MAC addresses here, to be hashed.
    pub src: Address,
    pub dst: Address,
    pub proto: u64,
    pub sport: u64,
    pub dport: u64,
    /// Where the transport header starts; in a frame that is not IP, what follows the tags.
    pub payload: u64,
    /// For captures and explanations: a `Record`'s notes above, and its member below.
    pub trail: u64,
    pub rare: RareFields,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct RareFields {
    pub vlan: u32,
    pub ether_type: u32,
    pub length: u32,
    pub hop_limit: u32,
    pub tcp_flags: u32,
    pub icmp_type: u32,
}

impl Packet {
    /// The source could be read. The rest of the header may still be malformed.
    pub const IPV4: u64 = 1;
    pub const IPV6: u64 = 2;
    pub const IP: u64 = Self::IPV4 | Self::IPV6;
    pub const FRAGMENT: u64 = 4;
    /// ARP, neighbour discovery, MLD or LACP.
    pub const NEIGHBOR: u64 = 8;
}

macro_rules! read_from {
    ($($name:ident: $type:ty = $($path:ident).+),+ $(,)?) => {$(
        #[inline(always)]
        fn $name(&self) -> $type {
            self.$($path).+ as $type
        }
    )+};
}

impl Fields for Packet {
    read_from!(
        src: Address = src,
        dst: Address = dst,
        proto: u64 = proto,
        sport: u64 = sport,
        dport: u64 = dport,
        vlan: u64 = rare.vlan,
        ether_type: u64 = rare.ether_type,
        length: u64 = rare.length,
        hop_limit: u64 = rare.hop_limit,
        tcp_flags: u64 = rare.tcp_flags,
        icmp_type: u64 = rare.icmp_type,
    );

    #[inline(always)]
    fn is(&self, any_of: u64) -> bool {
        self.traits & any_of != 0
    }

    #[inline(always)]
    fn is_malformed(&self) -> bool {
        (self.trail >> 32) as u32 & Record::MALFORMED != 0
    }

    #[inline(always)]
    fn trail(&mut self) -> &mut u64 {
        &mut self.trail
    }

    #[inline(always)]
    fn copied(&mut self) -> &mut Packet {
        self
    }
}

/// The source and destination MAC of the Ethernet header at an offset, each at the top of a word.
#[inline(always)]
pub fn macs(frame: Frame, offset: u64) -> (u64, u64) {
    let words: [u32; 3] = frame.read(offset).unwrap_or_default();
    let [first, second, third] = words.map(|word| u64::from(u32::from_be(word)));
    (second << 48 | third << 16, first << 32 | (second >> 16) << 16)
}
