//! Rate limits: checks each of a rule's token buckets, and charges them if all admit the packet.

mod bucket;
mod jiffy;

use xdpd_abi::context::Context;
use xdpd_abi::tables::{Action, Extras, Limit, MAX_LIMITS, Selector};

use crate::account;
use crate::parse::fields::Fields;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::{Bank, hide_from_verifier};

/// Returns zero, and charges each limit, if all of a rule's limits admit the packet. For a rule
/// that bans or challenges, a refusal returns the limit's position plus one. `rule` is the action's offset.
#[inline(always)]
pub fn refusal<'f>(packet: &mut impl Fields<'f>, action: &Action, rule: u64) -> u32 {
    if rarely!(uses.limits) && action.limit_count != 0 {
        if jiffy::is_exhausted(packet.bank(), action, &packet.context().1.limits) {
            account::over_limit(action);
            return 1;
        }
        let (frame, context) = packet.context_with_flow();
        return charge(frame, context, rule);
    }
    0
}

global_fn! {
    fn charge as xdpd_limit(_frame: &Frame, context: &mut Context, rule) {
        if !on!(uses.limits) {
            return 0;
        }
        let bank = Bank::of(Selector(context.selector));
        let refusal = first_refusal(bank, bank.at(rule), context);
        if refusal != 0 {
            account::over_limit(bank.at(rule));
        }
        refusal
    }
}

#[inline(always)]
fn first_refusal(bank: Bank, action: &Action, Context { packet, limits, .. }: &mut Context) -> u32 {
    jiffy::start(limits);
    let most = setting!(uses.limits).min(MAX_LIMITS as u64);
    // With several limits, check all before charging any: a source that is over its own limit must
    // not use up the rule's shared limit.
    let rounds = if most > 1 { 2 } else { 1 };
    for step in 0..rounds * most {
        let (charging, position) =
            if step < most { (most == 1, step) } else { (true, step - most) };
        if position >= hide_from_verifier(action.limit_count.into()) {
            continue;
        }
        let first = u64::from(action.extras) + size_of::<Extras>() as u64;
        let limit: &Limit = bank.at(first + position * size_of::<Limit>() as u64);
        // Read the clock first, or other CPUs would take a per-rule bucket's cache line meanwhile.
        let is_total = limit.per == Limit::PER_RULE;
        let now = if is_total { jiffy::exactly_now(limits) } else { jiffy::now(limits) };
        let Some(bucket_ref) = bucket::locate(action, position, limit, packet, now) else {
            continue;
        };
        let cost = limit.cost(packet.frame_length.into());
        // A full bucket admits any one packet, even one that is larger than the burst.
        let credit = limit.burst.saturating_sub(cost);
        if !bucket_ref.admit(limits, credit, (charging && !on!(test_run.on)).then_some(cost)) {
            if limit.per == Limit::PER_RULE {
                jiffy::note_refusal(bank, action, limits, bucket_ref.full_at());
            }
            return hide_from_verifier(position + 1) as u32;
        }
    }
    0
}
