//! The layout of the map of sources: an array of cache lines, divided into regions.

use crate::ledger::RULE_SLOTS;

/// The version in the name of the map's folder, and in the file that keeps the known sources.
pub const LAYOUT: u32 = 1;
pub const LINE_WORDS: usize = 8;

pub trait Memory {
    type Line<'a>: Line
    where
        Self: 'a;

    /// `None` past the end of the map.
    fn line(&self, number: u32) -> Option<Self::Line<'_>>;

    /// Returns the value. The eBPF programs also hide it from the compiler, which would otherwise
    /// turn arithmetic back into branches.
    #[inline(always)]
    fn opaque(value: u64) -> u64 {
        value
    }
}

/// One cache line. Each method is atomic, and takes a word's position modulo [`LINE_WORDS`].
pub trait Line: Copy {
    fn load(self, at: usize) -> u64;
    fn store(self, at: usize, value: u64);
    fn add(self, at: usize, more: u64);
    fn set_bits(self, at: usize, bits: u64);
}

#[derive(Clone, Copy)]
pub struct Region {
    pub first_line: u32,
    pub lines: u32,
}

impl Region {
    pub const HEADER: Self = Self { first_line: 0, lines: 1 };
    /// Token buckets: two words for each rule slot, for its trickle or its shedding.
    pub const RULES: Self = Self::HEADER.then(2 * RULE_SLOTS / LINE_WORDS as u32);
    /// Token buckets for the challenges to each /24 or /48, by hash.
    pub const NETWORKS: Self = Self::RULES.then(1 << 9);
    /// Token buckets for all challenges and for second tries.
    pub const TOTALS: Self = Self::NETWORKS.then(1);
    /// Four words for each service, by hash.
    pub const SERVICES: Self = Self::TOTALS.then(1 << 16);
    /// The acknowledgment numbers that would complete the latest handshakes.
    pub const HANDSHAKES: Self = Self::SERVICES.then(1 << 12);
    pub const FILTER: Self = Self::HANDSHAKES.then(1 << 14);
    pub const VISITS: Self = Self::FILTER.then(1 << 18);
    pub const KNOWN: Self = Self::VISITS.then(3 << 17);

    const fn then(self, lines: u32) -> Self {
        Self { first_line: self.first_line + self.lines, lines }
    }

    pub const fn words(self) -> u32 {
        self.lines * LINE_WORDS as u32
    }

    /// The line of the region's word `index`, and the word's position in it. The index wraps.
    #[inline(always)]
    pub fn word<M: Memory>(self, memory: &M, index: u32) -> Option<(M::Line<'_>, usize)> {
        let line = memory.line(self.first_line + index % self.words() / LINE_WORDS as u32)?;
        Some((line, index as usize))
    }
}

pub const LINES: u32 = Region::KNOWN.first_line + Region::KNOWN.lines;

/// The words of the first line, which only the daemon writes.
#[derive(Clone, Copy)]
pub enum Header {
    /// This word and the next are the key of all hashes.
    Secret,
    SecretFactor,
    /// How long a source stays known, in the seconds of [`known`](super::known).
    Remember,
    /// The nanoseconds between two second tries, at the most that may pass.
    PassCost,
}

impl Header {
    #[inline(always)]
    pub fn get(self, memory: &impl Memory) -> u64 {
        memory.line(Region::HEADER.first_line).map_or(0, |line| line.load(self as usize))
    }

    pub fn set(self, memory: &impl Memory, value: u64) {
        if let Some(line) = memory.line(Region::HEADER.first_line) {
            line.store(self as usize, value);
        }
    }
}
