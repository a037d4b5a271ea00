//! A Bloom filter that is small enough for the CPU's cache, and tells that a source is a stranger.
//!
//! It holds every source that is known or has an exchange with this host, and errs only towards
//! "perhaps". Each word has two copies of the filter, one in each half. The daemon clears and
//! refills one copy at a time, so old sources fade while the other copy still has all live ones.

use super::keys::Source;
use super::memory::{Line, Memory, Region};

/// The bits of each copy within a word.
pub const COPIES: [u64; 2] = [u32::MAX as u64, !(u32::MAX as u64)];
/// How long to wait between clearing one copy and the other. No UDP flow stays idle for so long.
pub const ROTATION_SECONDS: u64 = 150;

/// The index of the source's word, and its three bits in the lower copy.
#[inline(always)]
fn place(source: Source) -> (u32, u64) {
    let hash = source.spread();
    let bit = |shift: u32| 1 << (hash >> shift & 31);
    ((hash >> (64 - Region::FILTER.words().ilog2())) as u32, bit(32) | bit(37) | bit(42))
}

#[inline(always)]
pub fn is_stranger(memory: &impl Memory, source: Source) -> bool {
    let (index, bits) = place(source);
    let Some((line, at)) = Region::FILTER.word(memory, index) else { return false };
    let missing = !line.load(at);
    missing & bits != 0 && missing >> 32 & bits != 0
}

#[inline(always)]
pub fn add(memory: &impl Memory, source: Source) {
    let (index, bits) = place(source);
    let both = bits | bits << 32;
    if let Some((line, at)) = Region::FILTER.word(memory, index)
        && line.load(at) & both != both
    {
        line.set_bits(at, both);
    }
}
