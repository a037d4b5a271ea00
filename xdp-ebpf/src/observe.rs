//! Copies single packets to the ring that captures read.

use xdpd_abi::context::Context;
use xdpd_abi::observe::{Record, Scratch, TAPS, Tap};
use xdpd_abi::outcomes::Outcome;

use crate::sys::frame::Frame;
use crate::sys::kernel::{cpu, monotonic_nanoseconds};
use crate::sys::maps::{self, SCRATCH, Values, send_record};
use crate::sys::slot::{Slot, member};

#[inline(always)]
pub fn offer_to_taps(frame: &Frame, context: &Context) {
    let Some(scratch) = SCRATCH.slot(0) else { return };
    for index in 0..TAPS {
        if let Some(tap) = maps::TAPS.slot(index as u32)
            && wants(tap, context)
            && is_due(tap, member!(scratch, passed_over).wrapping(index))
            && !copy(tap, scratch, frame, context)
        {
            member!(tap, skipped).fetch_add(1);
        }
    }
}

#[inline(always)]
fn wants(tap: Slot<Tap>, Context { trace, .. }: &Context) -> bool {
    let allows = |wanted: Slot<u32>, actual: u32| [0, actual].contains(&wanted.load());
    member!(tap, outcomes).load().wrapping_shr(Outcome::split(trace.outcome).0) & 1 != 0
        && allows(member!(tap, interface), trace.interface.into())
        && allows(member!(tap, rule), trace.rule)
}

#[inline(always)]
fn is_due(tap: Slot<Tap>, passed_over: Slot<u64>) -> bool {
    let count = passed_over.load() + 1;
    let is_due = count >= member!(tap, sample).load().into();
    passed_over.store(if is_due { 0 } else { count });
    is_due
}

/// False if the ring is full.
#[inline(always)]
fn copy(tap: Slot<Tap>, scratch: Slot<Scratch>, frame: &Frame, context: &Context) -> bool {
    // A rewrite may have changed the length.
    let length = frame.measure();
    member!(scratch, record).store(Record {
        time: monotonic_nanoseconds(),
        src: context.packet.src,
        traits: context.packet.traits,
        length: length as u32,
        trace: context.trace,
        cpu: cpu(),
        serial: member!(tap, serial).load(),
        sample: member!(tap, sample).load().into(),
    });
    send_record(scratch, frame, length.min(member!(tap, snap_length).load().into()))
}
