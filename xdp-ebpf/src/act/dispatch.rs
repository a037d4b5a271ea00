//! Performs each kind of action, and returns its outcome.

use core::hint::cold_path;

use xdpd_abi::context::Context;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::{Action, ActionKind, Target};

use super::admit::admit;
use super::choose::choose;
use super::{rewrite, route};
use crate::mark;
use crate::parse::fields::Fields;
use crate::sys::frame::Frame;
use crate::sys::jumps::unlikely;
use crate::sys::maps::{CPUS, DEVICES, SOCKETS, Targets, broadcast, redirect};
use crate::sys::settings::{on, rarely};

type Released<'f> = (&'f mut Frame, &'f mut Context);

/// Performs any action except a drop, and sets the rule's mark.
#[inline(always)]
pub fn carry_out<'f>(packet: impl Fields<'f>, action: &Action) -> Outcome {
    if !on!(uses.redirects) {
        return Outcome::Pass;
    }
    let selector = packet.selector();
    let (outcome, (frame, context)) = dispatch(packet, action);
    if rarely!(uses.marks) && action.has_mark != 0 && outcome != Outcome::DropCongestion {
        context.selector = selector.0;
        mark::attach(frame, context, action.extras.into());
    }
    outcome
}

/// A chain of `if`s and not a `match`, so that the tests for unused kinds are removed at load.
#[inline(always)]
fn dispatch<'f>(packet: impl Fields<'f>, action: &Action) -> (Outcome, Released<'f>) {
    macro_rules! try_each {
        ($($kind:ident)+) => {$(
            if !matches!(ActionKind::$kind, ActionKind::Reject | ActionKind::Continue | ActionKind::Challenge)
                && on!(uses.actions[ActionKind::$kind as usize])
                && !unlikely!(action.kind.into(), "!=", const ActionKind::$kind as u8)
            {
                return perform(ActionKind::$kind, packet, action);
            }
        )+};
    }
    xdpd_abi::action_kinds!(try_each);
    (Outcome::Aborted, packet.release())
}

/// `kind` is a constant, so only one arm is left after inlining.
#[inline(always)]
fn perform<'f>(
    kind: ActionKind,
    mut packet: impl Fields<'f>,
    action: &Action,
) -> (Outcome, Released<'f>) {
    let outcome = match kind {
        ActionKind::Pass => Outcome::Pass,
        // Never reached: earlier stages handle these, since they know the reason for a drop.
        ActionKind::Drop | ActionKind::Reject | ActionKind::Continue | ActionKind::Challenge => {
            Outcome::Aborted
        }
        ActionKind::Tx => {
            cold_path();
            let (frame, context) = packet.release();
            let outcome = if rewrite::swap_macs(frame) { Outcome::Tx } else { Outcome::Aborted };
            return (outcome, (frame, context));
        }
        ActionKind::Route => {
            cold_path();
            packet.context_with_flow();
            let (frame, context) = packet.release();
            return (by_route(frame, context), (frame, context));
        }
        ActionKind::Xsk => {
            cold_path();
            match redirect(&SOCKETS, packet.rx_queue()) {
                true => Outcome::RedirectXsk,
                false => Outcome::FallbackXsk,
            }
        }
        ActionKind::Cpu if packet.has_split_link_header() => Outcome::FallbackCpu,
        ActionKind::Cpu => {
            let target = packet.bank().at(action.target.into());
            let cpu = choose(&mut packet, target);
            match admit(&mut packet, target, cpu).map(|cpu| send(&CPUS, cpu)) {
                Some(true) => Outcome::RedirectCpu,
                Some(false) => Outcome::FallbackCpu,
                None => Outcome::DropCongestion,
            }
        }
        ActionKind::Forward => return forward(packet, action),
        ActionKind::Program => {
            cold_path();
            // Only note the slot. The tail call does not return, so it comes after the counting.
            packet.context().1.trace.member = action.target;
            match action.target == u32::from(Target::NOWHERE) {
                false => Outcome::Program,
                true => Outcome::FallbackProgram,
            }
        }
    };
    (outcome, packet.release())
}

/// A test run ignores a missing target: the targets of an unapplied config are not in the maps yet.
#[inline(always)]
fn send(map: &'static impl Targets, member: u32) -> bool {
    redirect(map, member) || rarely!(test_run.on) && member != u32::from(Target::NOWHERE)
}

#[inline(always)]
fn by_route(frame: &mut Frame, context: &mut Context) -> Outcome {
    match route::forward(frame, context) {
        0 => Outcome::FallbackRoute,
        _ if context.arrival.is_generic() => Outcome::RedirectRouteGeneric,
        _ => Outcome::RedirectRoute,
    }
}

#[inline(always)]
fn forward<'f>(mut packet: impl Fields<'f>, action: &Action) -> (Outcome, Released<'f>) {
    let target: &Target = packet.bank().at(action.target.into());
    let member = choose(&mut packet, target);
    let is_broadcast = rarely!(uses.broadcast) && target.balance == Target::BROADCAST;
    let redirected = if packet.has_split_link_header() {
        false
    } else if is_broadcast {
        // The kernel would count a broadcast to no device as a success, and raise no event.
        let has_other_device = target.bucket_count > 1 || member != packet.interface().slot;
        has_other_device && broadcast(target.state.into())
    } else {
        send(&DEVICES, member)
    };
    let selector = packet.selector();
    let (frame, context) = packet.release();
    let outcome = if !redirected {
        Outcome::DropNoTarget
    } else if rarely!(uses.rewrites) && target.rewrite != 0 && {
        context.selector = selector.0;
        rewrite::apply(frame, context, target.rewrite.into()) == 0
    } {
        Outcome::Aborted
    } else if context.arrival.is_generic() {
        Outcome::RedirectForwardGeneric
    } else if is_broadcast {
        Outcome::RedirectBroadcast
    } else {
        Outcome::RedirectForward
    };
    (outcome, (frame, context))
}
