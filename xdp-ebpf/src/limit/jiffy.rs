//! A per-CPU cache of the clock and of exhausted limits, valid for one jiffy. Reading the clock
//! costs more than all the rest of dropping a packet.

use xdpd_abi::context::RecentLimits;
use xdpd_abi::ledger::TICKS_PER_NANOSECOND;
use xdpd_abi::tables::{Action, Extras};

use crate::sys::barriers::{hide_from_compiler, reload};
use crate::sys::kernel::{jiffies, monotonic_nanoseconds};
use crate::sys::tables::Bank;

/// After this many refusals in one jiffy, the rule's packets are dropped without asking the bucket.
const FLOOD: u64 = 32;
/// Twice the longest jiffy. A bucket further from full than this cannot fill up while skipped.
const MIN_DEBT: u64 = 20_000_000 * TICKS_PER_NANOSECOND;

/// Call this for each packet before [`now`].
#[inline(always)]
pub fn start(recent: &mut RecentLimits) {
    let jiffy = jiffies();
    recent.is_exact = 0;
    if recent.jiffy != jiffy {
        recent.jiffy = jiffy;
        exactly_now(recent);
    }
}

/// The cached time in ticks, which is up to a jiffy behind.
#[inline(always)]
pub fn now(recent: &RecentLimits) -> u64 {
    reload(&recent.time)
}

#[inline(always)]
pub fn exactly_now(recent: &mut RecentLimits) -> u64 {
    if reload(&recent.is_exact) == 0 {
        recent.time = monotonic_nanoseconds().wrapping_mul(TICKS_PER_NANOSECOND);
        recent.is_exact = 1;
    }
    now(recent)
}

/// Whether a flood has used up a per-rule limit in this jiffy. The next jiffy checks again.
#[inline(always)]
pub fn is_exhausted(bank: Bank, action: &Action, recent: &RecentLimits) -> bool {
    let jiffy = jiffies();
    recent.refusals[place(action, recent)] == count_base(identity(bank, action), jiffy) + FLOOD
}

/// Counts a refusal by a per-rule limit, whose bucket will be full at `full_at`.
#[inline(always)]
pub fn note_refusal(bank: Bank, action: &Action, recent: &mut RecentLimits, full_at: u64) {
    let identity = identity(bank, action);
    if identity != 0 && full_at > now(recent) + MIN_DEBT {
        let base = count_base(identity, recent.jiffy);
        let refusals = &mut recent.refusals[place(action, recent)];
        *refusals = 1 + if refusals.wrapping_sub(base) < FLOOD { *refusals } else { base };
    }
}

#[inline(always)]
fn identity(bank: Bank, action: &Action) -> u64 {
    bank.at::<Extras>(action.extras.into()).limits_identity
}

#[inline(always)]
fn place(action: &Action, recent: &RecentLimits) -> usize {
    hide_from_compiler(action.slot.into()) as usize % recent.refusals.len()
}

/// The start of a refusal count. It differs by limits and jiffy, so a stale count is ignored.
#[inline(always)]
fn count_base(identity: u64, jiffy: u64) -> u64 {
    identity.wrapping_add(jiffy).wrapping_mul(2 * FLOOD)
}
