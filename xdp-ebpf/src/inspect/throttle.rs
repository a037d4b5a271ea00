//! Rate limits on the extra work that packets can cause: log lines, reject replies and bans.

use xdpd_abi::context::Address;
use xdpd_abi::inspection::{BANS_PER_SECOND, LOG_LINES_PER_SECOND, REJECTS_PER_SECOND};

use crate::hash;
use crate::sys::barriers::hide_from_compiler;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::maps::{SHARED, THROTTLES, Values};
use crate::sys::slot::{Slot, member};

const SECOND: u64 = 1_000_000_000;
/// A source is reported at most once in 2^27 ns (134 ms), which gives the daemon time to ban it.
const REPORT_PERIOD_BITS: u32 = 27;

/// If the rule may log a line now, returns the number of packets skipped since its last line.
#[inline(always)]
pub fn take_line(rule_slot: u32) -> Option<u64> {
    let throttle = THROTTLES.slot(rule_slot)?;
    let (lines, left_out) = (member!(throttle, lines), member!(throttle, left_out));
    let (number, now) = (lines.load(), (coarse_nanoseconds() / 1_000_000) as u32);
    let position = hide_from_compiler(number % LOG_LINES_PER_SECOND as u64);
    let oldest = member!(throttle, line_times).get(position as usize)?;
    if now.wrapping_sub(oldest.load()) <= 1000
        || lines.compare_and_swap(number, number + 1) != number
    {
        left_out.fetch_add(1);
        return None;
    }
    oldest.store(now);
    Some(left_out.swap(0))
}

/// `rule` is the rule's slot plus one, or zero for an interface's default action.
#[inline(always)]
pub fn allows_rejection(rule: u32) -> bool {
    let paid_at = match rule.checked_sub(1) {
        Some(slot) => THROTTLES.slot(slot).map(|throttle| member!(throttle, rejects_paid_at)),
        None => SHARED.slot(0).map(|shared| member!(shared, rejects_paid_at)),
    };
    paid_at
        .is_some_and(|time| take_token(time, coarse_nanoseconds(), REJECTS_PER_SECOND, SECOND / 10))
}

#[inline(always)]
pub fn allows_ban(source: Address) -> bool {
    let Some(shared) = SHARED.slot(0) else { return false };
    let now = coarse_nanoseconds();
    let hash = hide_from_compiler(hash::source(source, now >> REPORT_PERIOD_BITS));
    let reported = member!(shared, reported).wrapping((hash >> 32) as usize);
    let is_due = reported.load() != hash
        && take_token(member!(shared, bans_paid_at), now, BANS_PER_SECOND, SECOND);
    if is_due {
        reported.store(hash);
    }
    is_due
}

/// Takes a token from a bucket that is full at `paid_at`. It holds `credit` nanoseconds of tokens.
#[inline(always)]
fn take_token(paid_at: Slot<u64>, now: u64, per_second: u64, credit: u64) -> bool {
    let before = paid_at.load();
    if before >= now + credit {
        return false;
    }
    if before < now {
        paid_at.compare_and_swap(before, now);
    }
    paid_at.fetch_add(SECOND / per_second);
    true
}
