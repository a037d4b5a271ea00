//! Inspects the rules that a packet matches in the tables, in order, until one decides.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::fields::Field;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::{Action, ActionKind, MAX_CONTINUE_RULES, MAX_TESTED_RULES, Selector};

use super::matches::{checks_of, passes_checks};
use super::{challenge, report, throttle};
use crate::parse::fields::Flow;
use crate::parse::parsed::Parsed;
use crate::reply::{self, Cookie};
use crate::sources::arriving;
use crate::stages::{self, Decision, unless_drop};
use crate::sys::barriers::{not_unrolled, reload};
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::{on, setting};
use crate::sys::tables::{Bank, interface};
use crate::{account, classify, limit, state};

#[inline(always)]
pub fn run(frame: &mut Frame, context: &mut Context) -> Outcome {
    (context.inspection.is_limited, context.inspection.syncookies) = (0, 0);
    context.inspection.challenged = 0;
    for _ in not_unrolled((MAX_CONTINUE_RULES + MAX_TESTED_RULES + 1) as u64) {
        if try_rule(frame, context) == 0 {
            break;
        }
    }
    let decision = decide(frame, context);
    if decision.is_ok() && on!(uses.fields[Field::State as usize]) {
        state::note_request(frame, context);
    }
    stages::carry_out(Parsed::resume(frame, context), decision)
}

global_fn! {
    /// Returns zero if the current rule decides. Otherwise it moves on to the next matching rule.
    fn try_rule as xdpd_try_rule(frame: &mut Frame, context: &mut Context) {
        let rule = context.inspection.rule.into();
        if rule == 0 {
            return 0;
        }
        let action: &Action = Bank::of(Selector(context.selector)).at(rule);
        if passes_checks(frame, context, rule) != 0 && !skips(context, action) {
            apply(frame, context, action, rule);
            if reload(&context.inspection.is_limited) != 0 || !goes_on(frame, context, action) {
                return 0;
            }
            context.trace.rule = 0;
        }
        context.inspection.rule = classify::next_match(frame, context, action).unwrap_or(0) as u32;
        1
    }
}

#[inline(always)]
fn skips(context: &mut Context, action: &Action) -> bool {
    on!(uses.sources)
        && action.is_inspected & Action::TRICKLES != 0
        && arriving::trickles(context, action)
}

/// Whether a matching rule leaves the packet to the later rules.
#[inline(always)]
fn goes_on(frame: &Frame, context: &mut Context, action: &Action) -> bool {
    if on!(uses.challenges) && action.is(ActionKind::Challenge) {
        context.inspection.challenged = challenge::run(frame, context);
        return reload(&context.inspection.challenged) == 0;
    }
    action.is(ActionKind::Continue)
}

/// Applies a matching rule's side effects: its counters, limits, logs and bans.
#[inline(always)]
fn apply(frame: &mut Frame, context: &mut Context, action: &Action, rule: u64) {
    let mut packet = Parsed::resume(frame, context);
    account::rule(&mut packet, action);
    context.inspection.is_limited = limit::refusal(&mut packet, action, rule);
    if let Some(checks) = checks_of(Bank::of(Selector(context.selector)), action) {
        if on!(uses.sheds) && checks.sheds != 0 && challenge::is_shed(frame, context, rule) != 0 {
            context.inspection.is_limited = 1;
            account::over_limit(action);
        }
        context.trace.continued |= checks.continued;
        context.inspection.syncookies |= u32::from(checks.syncookies);
        report::log_and_ban(frame, context, checks, action);
    }
}

#[inline(always)]
fn decide(frame: &Frame, context: &mut Context) -> Decision {
    let (selector, rule) = (Selector(context.selector), context.inspection.rule);
    let bank = Bank::of(selector);
    if context.inspection.is_limited != 0 {
        return Err(over_limit(frame, context, bank.at(rule.into())));
    }
    if on!(uses.challenges) && context.inspection.challenged != 0 {
        return Err(challenged(context));
    }
    let action = match rule {
        0 => unless_drop(&interface(selector).default, Outcome::DropDefault)?,
        _ => unless_drop(bank.at(rule.into()), Outcome::DropRule)?,
    };
    if on!(uses.syncookies)
        && reload(&context.inspection.syncookies) != 0
        && (action.is(ActionKind::Pass) || action.is(ActionKind::Cpu))
    {
        match reply::ask_for_cookie(frame, context) {
            answer if answer == Cookie::Made as u32 => {
                if on!(uses.sources) {
                    challenge::note_cookie(frame, context, 0);
                }
                return Err(with_reply(context, Outcome::SynCookie));
            }
            answer if answer == Cookie::Repeated as u32 => return Err(Outcome::DropRule),
            _ => {}
        }
    }
    if on!(uses.challenges)
        && reload(&context.inspection.syncookies) != 0
        && !action.is(ActionKind::Reject)
    {
        context.inspection.challenged = challenge::in_place_of_cookie(frame, context);
        if reload(&context.inspection.challenged) != 0 {
            return Err(challenged(context));
        }
    }
    unless_rejected(frame, context, action)
}

/// The outcome of a packet that has failed a challenge.
#[inline(always)]
fn challenged(context: &mut Context) -> Outcome {
    let outcome = context.inspection.challenged;
    let mut replies = [Outcome::SynCookie, Outcome::SynProof, Outcome::Truncated].into_iter();
    let reply = replies.find(|&reply| reply as u32 == outcome);
    reply.map_or(Outcome::DropChallenge, |reply| with_reply(context, reply))
}

/// Schedules the tail call that builds the reply.
#[inline(always)]
fn with_reply(context: &mut Context, outcome: Outcome) -> Outcome {
    context.trace.member = setting!(reply_slot) as u32;
    outcome
}

#[inline(always)]
fn over_limit(frame: &Frame, context: &mut Context, action: &Action) -> Outcome {
    let checks = checks_of(Bank::of(Selector(context.selector)), action);
    let limits = checks.map_or(0, |checks| u32::from(checks.truncates) << 1);
    if on!(uses.challenges)
        && limits.wrapping_shr(context.inspection.is_limited) & 1 != 0
        && challenge::answer_query(frame, context, 0) == Outcome::Truncated as u32
    {
        return with_reply(context, Outcome::Truncated);
    }
    Outcome::DropLimit
}

#[inline(always)]
fn unless_rejected(frame: &Frame, context: &mut Context, action: &'static Action) -> Decision {
    if !on!(uses.rejects) || !action.is(ActionKind::Reject) {
        return Ok(action);
    }
    reject(frame, context);
    Err(Outcome::DropReject)
}

global_fn! {
    /// Schedules the tail call that builds the reply, if the packet may get one.
    fn reject as xdpd_reject(frame: &Frame, context: &mut Context) {
        if on!(uses.rejects)
            && !context.packet.is(Packet::NEIGHBOR)
            && reply::may_reject(frame, &context.packet)
            && throttle::allows_rejection(context.trace.rule)
        {
            context.trace.member = setting!(reply_slot) as u32;
        }
        0
    }
}
