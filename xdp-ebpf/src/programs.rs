//! The XDP programs, in the order in which tail calls take a packet through them.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_PASS, XDP_REDIRECT, XDP_TX};
use xdpd_abi::context::{Arrival, Context, OBSERVER_SLOT};
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::Selector;

use crate::parse::headers::{Ipv4, Ipv6, ether};
use crate::parse::parsed::Parsed;
use crate::parse::plain::{Link, Plain};
use crate::sys::frame::Frame;
use crate::sys::jumps::unlikely;
use crate::sys::maps::tail_call;
use crate::sys::programs::xdp_program;
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::{hide_from_verifier, interface, selector};
use crate::{account, inspect, observe, reply, sample, stages, state};

xdp_program! {
    /// The program that is attached to a link. No policy change replaces it. If its slot is empty
    /// it passes everything, which serves drivers that transmit only while a program is attached.
    fn xdpd(frame, context) {
        let arrival = setting!(entry.arrival) as u32;
        context.arrival = Arrival(arrival);
        tail_call(frame, context, setting!(entry.link));
        XDP_PASS
    }
}

xdp_program! {
    /// The fast path for plain TCP and UDP. Any other packet, and any that is captured or sampled,
    /// goes to the next program by a tail call.
    fn xdpd_plain(frame, context, strides) {
        let selector = selector(context.arrival);
        let handled = match is_watched(selector, || sample::count(strides)) {
            true => None,
            false => run_if_plain::<false>(frame, selector, context),
        };
        finish(frame, context, selector, handled, || setting!(portless_slot))
    }
}

xdp_program! {
    /// The fast path for ICMP, fragments and other protocols, kept apart to keep TCP and UDP fast.
    fn xdpd_portless(frame, context, strides) {
        let selector = selector(context.arrival);
        let handled = match is_watched(selector, || sample::is_due(strides)) {
            true => None,
            false => run_if_plain::<true>(frame, selector, context),
        };
        finish(frame, context, selector, handled, || setting!(general_slot))
    }
}

/// Counts a handled packet and returns its verdict. Tail-calls `next_slot` for any other packet.
#[inline(always)]
fn finish(
    frame: &mut Frame,
    context: &mut Context,
    selector: Selector,
    handled: Option<(Outcome, u64)>,
    next_slot: impl FnOnce() -> u64,
) -> u32 {
    let (outcome, length) = handled.unwrap_or_else(|| {
        core::hint::cold_path();
        tail_call(frame, context, next_slot());
        (Outcome::Aborted, frame.total_length())
    });
    account::outcome(interface(selector), outcome, length);
    verdict(frame, context, outcome)
}

#[inline(always)]
fn is_watched(Selector(flags): Selector, is_picked: impl FnOnce() -> bool) -> bool {
    // Test a copy. If the verifier learned the selector's bits, it would walk the rest twice.
    unlikely!((flags & (Selector::OBSERVED | Selector::SAMPLED)).into(), "!=", const 0)
        && (flags & Selector::SAMPLED != 0 && is_picked() || flags & Selector::OBSERVED != 0)
}

/// IPv4 and IPv6 each get their own inlined copy of the stages, in which the family is a constant.
#[inline(always)]
fn run_if_plain<const IS_PORTLESS: bool>(
    frame: &mut Frame,
    selector: Selector,
    context: &mut Context,
) -> Option<(Outcome, u64)> {
    let link = Link::of(frame)?;
    if link.ether_type == ether::IPV4 {
        Some(stages::run(Plain::<Ipv4>::parse::<IS_PORTLESS>(link, selector, context)?))
    } else if link.ether_type == ether::IPV6 {
        Some(stages::run(Plain::<Ipv6>::parse::<IS_PORTLESS>(link, selector, context)?))
    } else {
        None
    }
}

xdp_program! {
    /// The slow path, for any frame. It records the reasons for the outcome in the context.
    fn xdpd_general(frame, context, strides) {
        let mut selector = match on!(test_run.on) {
            true => Selector(setting!(test_run.selector) as u32),
            false => selector(context.arrival),
        };
        if selector.0 & Selector::SAMPLED != 0 && sample::is_due(strides) {
            selector.0 |= Selector::PICKED;
        }
        let selector = Selector(hide_from_verifier(selector.0.into()) as u32);
        let (outcome, length) = stages::run(Parsed::parse(frame, selector, context));
        record(frame, context, outcome, length);
        verdict(frame, context, outcome)
    }
}

xdp_program! {
    /// Finishes the policy for a packet whose first matching rule needs the inspection stage.
    fn xdpd_inspect(frame, context) {
        let length = context.packet.frame_length.into();
        let outcome = inspect::run(frame, context);
        record(frame, context, outcome, length);
        if has_reply(context) {
            return call_target(frame, context);
        }
        verdict(frame, context, outcome)
    }
}

/// Counts the outcome. If the packet is sampled or captured, this tail-calls and does not return.
#[inline(always)]
fn record(frame: &mut Frame, context: &mut Context, outcome: Outcome, length: u64) {
    account::outcome(interface(Selector(context.selector)), outcome, length);
    context.trace.outcome = outcome as u32;
    if context.selector & (Selector::PICKED | Selector::OBSERVED) != 0 {
        context.trace.interface = interface(Selector(context.selector)).slot as u16;
        if is_to_be_noted(outcome) {
            context.trace.forwarded_slot = setting!(forwarded_slot) as u32;
        }
        if context.selector & Selector::PICKED != 0 {
            tail_call(frame, context, setting!(sample_slot));
        }
        pass_to_observer(frame, context);
    }
}

#[inline(always)]
fn pass_to_observer(frame: &mut Frame, context: &mut Context) {
    if context.selector & Selector::OBSERVED != 0 {
        tail_call(frame, context, OBSERVER_SLOT.into());
    }
}

xdp_program! {
    /// Sends the daemon a sample of a picked packet, if one is due. The verdict does not change.
    fn xdpd_sample(frame, context, strides) {
        sample::offer(frame, context, strides);
        pass_to_observer(frame, context);
        recorded_verdict(frame, context)
    }
}

xdp_program! {
    /// Copies a packet to the captures that want it. The verdict does not change.
    fn xdpd_observe(frame, context) {
        observe::offer_to_taps(frame, context);
        recorded_verdict(frame, context)
    }
}

#[inline(always)]
fn recorded_verdict(frame: &mut Frame, context: &mut Context) -> u32 {
    if context.trace.outcome == Outcome::Program as u32 || has_reply(context) {
        return call_target(frame, context);
    }
    let slot = context.trace.forwarded_slot;
    if slot != 0 {
        tail_call(frame, context, slot.into());
    }
    Outcome::split(context.trace.outcome).1
}

xdp_program! {
    /// Notes a frame that `forward:` or `route` is sending out, since no TC program will see it.
    fn xdpd_forwarded(frame, context) {
        state::note_forwarded(frame, &mut context.packet);
        XDP_REDIRECT
    }
}

#[inline(always)]
fn is_to_be_noted(outcome: Outcome) -> bool {
    on!(uses.notes_forwards) && !on!(test_run.on) && outcome.is_forwarded()
}

xdp_program! {
    /// Overwrites the frame with its reply. This runs last, so that a capture shows what arrived.
    fn xdpd_reply(frame, context) {
        if reply::build(frame, context) { XDP_TX } else { XDP_ABORTED }
    }
}

#[inline(always)]
fn has_reply(Context { trace, .. }: &Context) -> bool {
    let may_be =
        trace.outcome == Outcome::DropReject as u32 || Outcome::asks_for_proof(trace.outcome);
    may_be && trace.member != 0
}

#[inline(always)]
fn verdict(frame: &mut Frame, context: &mut Context, outcome: Outcome) -> u32 {
    if rarely!(uses.hands_on) {
        if outcome == Outcome::Program {
            return call_target(frame, context);
        }
        if is_to_be_noted(outcome) {
            tail_call(frame, context, setting!(forwarded_slot));
        }
    }
    outcome.xdp_action()
}

/// Tail-calls the user's program or `xdpd_reply`. The slot is empty only in a test run.
#[inline(always)]
fn call_target(frame: &mut Frame, context: &mut Context) -> u32 {
    let slot = context.trace.member.into();
    tail_call(frame, context, slot);
    XDP_PASS
}
