//! Carries out the actions that send a packet somewhere.

mod choose;
mod rewrite;
mod route;

use xdpd_abi::ledger::Outcome;
use xdpd_abi::tables::{Action, Target};

use crate::mark;
use crate::parse::Fields;
use crate::sys::frame::Frame;
use crate::sys::maps::{CPUS, DEVICES, SOCKETS, broadcast, redirect};
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::Tables;

/// For any action but a drop.
#[inline(always)]
pub fn carry_out(frame: Frame, packet: &mut impl Fields, action: &Action) -> Outcome {
    let outcome = send(frame, packet, action);
    // This comes last, because the packet's fields cannot be read after it.
    if rarely!(uses.marks) && action.has_mark != 0 {
        mark::attach(frame, *Tables::get().at(action.extras.into()));
    }
    outcome
}

#[inline(always)]
fn send(frame: Frame, packet: &mut impl Fields, action: &Action) -> Outcome {
    let kind = action.kind;
    if kind == Action::PASS {
        return Outcome::Pass;
    }
    if rarely!(uses.tx) && kind == Action::TX {
        return bounce(frame);
    }
    if rarely!(uses.route) && kind == Action::ROUTE {
        return match route::forward(frame, packet.copied()) {
            0 => Outcome::FallbackRoute,
            _ if on!(interface.generic) => Outcome::RedirectRouteGeneric,
            _ => Outcome::RedirectRoute,
        };
    }
    if rarely!(uses.xsk) && kind == Action::XSK {
        return match redirect(&SOCKETS, rx_queue(frame)) {
            true => Outcome::RedirectXsk,
            false => Outcome::FallbackXsk,
        };
    }
    let target: &Target = Tables::get().at(action.target.into());
    let member = choose::member(frame, packet, target);
    if rarely!(interface.observed) {
        *packet.trail() |= u64::from(member);
    }
    // A config that is only being tried has no targets in the maps yet.
    let is_there = |redirected: bool| {
        redirected || rarely!(interface.explaining) && member != u32::from(Target::NOWHERE)
    };
    if on!(uses.cpu) && kind == Action::CPU {
        return if is_there(redirect(&CPUS, member)) {
            Outcome::RedirectCpu
        } else {
            Outcome::FallbackCpu
        };
    }
    if !on!(uses.forward) {
        return Outcome::Aborted;
    }
    let is_broadcast = rarely!(uses.broadcast) && target.balance == Target::BROADCAST;
    let redirected = if is_broadcast {
        // The kernel would call a broadcast to nobody a success, and report nothing.
        let has_audience = target.bucket_count > 1 || member != setting!(interface.slot) as u32;
        has_audience && broadcast(target.state.into())
    } else {
        is_there(redirect(&DEVICES, member))
    };
    if !redirected {
        Outcome::DropNoTarget
    } else if rarely!(uses.rewrites)
        && target.rewrite != 0
        && rewrite::apply(frame, &mut target.rewrite.into()) == 0
    {
        Outcome::Aborted
    } else if on!(interface.generic) {
        Outcome::RedirectForwardGeneric
    } else if is_broadcast {
        Outcome::RedirectBroadcast
    } else {
        Outcome::RedirectForward
    }
}

/// A test run cannot choose its queue, so an explanation brings it along.
#[inline(always)]
pub fn rx_queue(frame: Frame) -> u32 {
    match setting!(interface.explaining) {
        0 => frame.rx_queue(),
        queue => queue as u32 - 1,
    }
}

#[inline(always)]
fn bounce(frame: Frame) -> Outcome {
    match frame.read(0) {
        Some(macs) if frame.write(0, swapped(macs)) => Outcome::Tx,
        _ => Outcome::Aborted,
    }
}

/// Two MAC addresses the other way round. Whole words keep the stack's accesses aligned.
#[inline(always)]
fn swapped([a, b, c]: [u32; 3]) -> [u32; 3] {
    [b >> 16 | c << 16, c >> 16 | a << 16, a >> 16 | b << 16]
}
