//! A rate limit that chooses what is lost: `over = "shed"`.
//!
//! All packets share one token bucket, but the worse a packet's rank, the fuller the bucket has to
//! be. Better packets drain it first, and worse ones get what they leave.

use super::bucket::{self, SECOND};
use super::keys::{Service, Source};
use super::known::Known;
use super::memory::{Memory, Region};
use super::visits::{self, MIN_RETRY, bit_length};

/// The ranks, from the best. The ones between the last two are for clients by their rate.
const USUAL_OLD_FLOW: u64 = 0;
const USUAL: u64 = 1;
const PROVED: u64 = 2;
const FIRST_TRY: u64 = 19;
/// How much emptier the bucket may be for each better rank.
const RANK_CREDIT: u64 = SECOND / 250;
/// The same for known clients at their usual rate, whose bursts should never be cut.
const USUAL_CREDIT: u64 = SECOND / 8;
/// Any client may send this many packets in a second or two without being called heavy.
const MODEST_COUNT: u64 = 8;
/// One packet in this many is kept for those that the ranks refuse, so that nobody is shut out.
const RESERVE_SHARE: u64 = 16;

#[inline(always)]
pub fn rank(
    memory: &impl Memory,
    (source, service): (Source, Service),
    now: u64,
    is_old_flow: bool,
) -> u64 {
    let visit = visits::find(memory, source, service, now);
    // A forger can use a client's address, but not its port. So old flows are counted apart.
    let count = visit.map_or(0, |visit| visit.count(is_old_flow, now));
    let Some(known) = Known::of(memory, source, now) else { return FIRST_TRY };
    if let Some(entry) = known.seen(service) {
        if count < MODEST_COUNT.max(2 << entry.level()) {
            return if is_old_flow { USUAL_OLD_FLOW } else { USUAL };
        }
    } else if known.proved().is_some() {
        if count < MODEST_COUNT {
            return PROVED;
        }
    } else if visit.is_none_or(|visit| visit.age(now) < MIN_RETRY) {
        return FIRST_TRY;
    }
    // Lighter clients come first, so the heavy ones share what is left.
    let count = count + visit.map_or(0, |visit| visit.count(false, now) * u64::from(is_old_flow));
    let by_rate = if count < MODEST_COUNT { count } else { 4 + bit_length(count) };
    (PROVED + 1 + by_rate).min(FIRST_TRY - 1)
}

/// Returns whether the limit admits a packet. `cost` is the time that the packet takes at the
/// limit's rate, in nanoseconds.
#[inline(always)]
pub fn admits(memory: &impl Memory, rule_slot: u32, rank: u64, now: u64, cost: u64) -> bool {
    let (main, reserve) = ((Region::RULES, 2 * rule_slot), (Region::RULES, 2 * rule_slot + 1));
    let for_usual = (USUAL + 1).saturating_sub(rank) * USUAL_CREDIT;
    let credit = (FIRST_TRY + 1).saturating_sub(rank) * RANK_CREDIT + for_usual;
    bucket::take(memory, main, now, cost, credit)
        || bucket::take(memory, reserve, now, cost.saturating_mul(RESERVE_SHARE), RANK_CREDIT)
            && bucket::take(memory, main, now, cost, 4 * USUAL_CREDIT)
}
