//! The keyed hashes by which sources and services are stored.

use super::memory::{Header, Line, Memory, Region};
use crate::packet::Address;

/// One IPv6 /48 can use only this many lines of known sources, so it cannot crowd out the others.
const LINES_PER_NETWORK: u32 = 2048;
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

/// An IPv4 address in the low half of the word, or the first 64 bits of an IPv6 address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Client(pub u64);

impl Client {
    #[inline(always)]
    pub fn new(address: Address, is_ipv4: bool) -> Self {
        Self(if is_ipv4 { address.high >> 32 } else { address.high })
    }

    #[inline(always)]
    fn is_ipv4(self) -> bool {
        self.0 >> 32 == 0
    }

    /// A number for the client's /24 or /48.
    #[inline(always)]
    pub(super) fn network(self) -> u64 {
        if self.is_ipv4() { self.0 >> 8 } else { self.0 >> 16 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Hasher {
    hash: u64,
    factor: u64,
}

impl Hasher {
    #[inline(always)]
    pub fn new(memory: &impl Memory) -> Self {
        let Some(header) = memory.line(Region::HEADER.first_line) else {
            return Self { hash: 0, factor: 1 };
        };
        let word = |word: Header| header.load(word as usize);
        Self { hash: word(Header::Secret), factor: word(Header::SecretFactor) | 1 }
    }

    /// Two rounds for each word: with one, the next word could cancel a flip of the top bit.
    #[inline(always)]
    pub fn with(self, word: u64) -> Self {
        let round = |hash: u64| (hash ^ hash >> 32).wrapping_mul(self.factor);
        Self { hash: round(round(self.hash ^ word)), ..self }
    }

    /// The high bits are the best mixed.
    #[inline(always)]
    pub fn finish(self) -> u64 {
        self.hash
    }
}

/// A client as the tables know it: the number of its line of known sources, and a tag below that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub u64);

impl Source {
    pub(super) const TAG_BITS: u32 = 21;

    #[inline(always)]
    pub fn of(memory: &impl Memory, client: Client) -> Self {
        let hasher = Hasher::new(memory);
        let hash = hasher.with(client.0).finish();
        let scaled = |hash: u64, lines: u32| ((hash >> 32) * u64::from(lines)) >> 32;
        let line = match client.is_ipv4() {
            true => scaled(hash, Region::KNOWN.lines),
            false => {
                let network = hasher.with(client.network()).finish();
                scaled(network, Region::KNOWN.lines - LINES_PER_NETWORK)
                    + scaled(hash, LINES_PER_NETWORK)
            }
        };
        Self::new(line as u32, hash >> (32 - Self::TAG_BITS))
    }

    #[inline(always)]
    pub(super) fn new(line: u32, tag: u64) -> Self {
        Self(u64::from(line) << Self::TAG_BITS | tag & ((1 << Self::TAG_BITS) - 1))
    }

    #[inline(always)]
    pub(super) fn line(self) -> u32 {
        (self.0 >> Self::TAG_BITS) as u32
    }

    #[inline(always)]
    pub(super) fn tag(self) -> u64 {
        self.0 & ((1 << Self::TAG_BITS) - 1)
    }

    /// Its high bits choose the source's place in the filter and among the visits.
    #[inline(always)]
    pub(super) fn spread(self) -> u64 {
        self.0.wrapping_mul(GOLDEN_RATIO)
    }
}

/// A hash of an address, a protocol and a port: its number among the services, and a tag below that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service(pub u64);

impl Service {
    pub(super) const TAG_BITS: u32 = 12;
    pub const TAGS: usize = 1 << Self::TAG_BITS;

    /// `port` is `NO_SHORT` for a protocol without ports.
    #[inline(always)]
    pub fn of(memory: &impl Memory, address: Address, proto: u32, port: u32) -> Self {
        let rest = (u64::from(proto) << 32 | u64::from(port)).wrapping_mul(GOLDEN_RATIO);
        let hash = Hasher::new(memory).with(address.high ^ rest).with(address.low).finish();
        let tag = 1 + (((hash >> 32) * (Self::TAGS as u64 - 1)) >> 32);
        Self(hash >> 32 << Self::TAG_BITS | tag)
    }

    /// What tells a source's services apart in its entries and visits. It is never zero.
    #[inline(always)]
    pub fn tag(self) -> u64 {
        self.0 % Self::TAGS as u64
    }

    #[inline(always)]
    pub(super) fn number(self) -> u32 {
        (self.0 >> Self::TAG_BITS) as u32
    }
}
