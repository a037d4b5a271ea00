//! Finds the fields that rules match.

pub mod any;
pub mod common;
pub mod headers;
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

/// A field that the packet lacks holds `NO_BYTE` or `NO_SHORT`.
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

/// The common parser fills these only for a policy that matches one of them.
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

    #[inline(always)]
    pub fn is(&self, any_of: u64) -> bool {
        self.traits & any_of != 0
    }

    #[inline(always)]
    pub fn is_malformed(&self) -> bool {
        (self.trail >> 32) as u32 & Record::MALFORMED != 0
    }

    #[inline(always)]
    pub fn note(&mut self, note: u32) {
        self.trail |= u64::from(note) << 32;
    }
}

/// The source and destination MAC of the Ethernet header at an offset, each at the top of a word.
#[inline(always)]
pub fn macs(frame: Frame, offset: u64) -> (u64, u64) {
    let words: [u32; 3] = frame.read(offset).unwrap_or_default();
    let [first, second, third] = words.map(|word| u64::from(u32::from_be(word)));
    (second << 48 | third << 16, first << 32 | (second >> 16) << 16)
}
