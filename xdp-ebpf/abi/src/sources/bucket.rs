//! A token bucket in one word, which holds the time in nanoseconds at which it is full again.

use super::memory::{Line, Memory, Region};

pub const SECOND: u64 = 1_000_000_000;

/// Takes `cost` nanoseconds' worth of tokens, unless the bucket lacks more than `credit` already.
#[inline(always)]
pub fn take(
    memory: &impl Memory,
    (region, index): (Region, u32),
    now: u64,
    cost: u64,
    credit: u64,
) -> bool {
    let Some((line, at)) = region.word(memory, index) else { return true };
    let full_at = line.load(at);
    if full_at > now.saturating_add(credit) {
        return false;
    }
    if full_at < now {
        line.store(at, now + cost);
    } else {
        line.add(at, cost);
    }
    true
}

/// Puts `cost` nanoseconds' worth of tokens back, if the bucket lacks that many.
#[inline(always)]
pub fn give_back(memory: &impl Memory, (region, index): (Region, u32), now: u64, cost: u64) {
    if let Some((line, at)) = region.word(memory, index)
        && line.load(at) > now.saturating_add(cost)
    {
        line.add(at, cost.wrapping_neg());
    }
}
