//! Copies single packets to the ring that captures read.

use xdpd_abi::context::Context;
use xdpd_abi::observe::{Record, Scratch, TAPS, Tap};
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::Membership;

use crate::parse::parsed::Parsed;
use crate::sys::barriers::hide_from_compiler;
use crate::sys::frame::Frame;
use crate::sys::kernel::{cpu, monotonic_nanoseconds};
use crate::sys::maps::{self, SCRATCH, Values, send_record};
use crate::sys::programs::global_fn;
use crate::sys::settings::{on, setting};
use crate::sys::slot::{Slot, member};
use crate::{block, classify, inspect};

#[inline(always)]
pub fn offer_to_taps(frame: &mut Frame, context: &mut Context) {
    let Some(scratch) = SCRATCH.slot(0) else { return };
    apply_filters(frame, context);
    for index in 0..TAPS {
        if let Some(tap) = maps::TAPS.slot(index as u32)
            && wants(tap, context)
            && passes_filter(frame, context, index as u64)
            && is_due(tap, member!(scratch, unsampled).wrapping(index))
            && !copy(tap, scratch, frame, context)
        {
            member!(tap, skipped).fetch_add(1);
        }
    }
}

global_fn! {
    /// Sets a bit in `search.candidates` for each tap whose filter matches in the lookup tables.
    fn apply_filters as xdpd_filters(frame: &mut Frame, context: &mut Context) {
        if on!(uses.rules) {
            context.selector = setting!(filters) as u32;
            let mut packet = Parsed::resume(frame, context);
            let sets = block::check_source(&packet).unwrap_or(Membership(0));
            context.search.candidates = classify::matching_rules(&mut packet, sets);
        }
        0
    }
}

#[inline(always)]
fn passes_filter(frame: &Frame, context: &mut Context, tap: u64) -> bool {
    let bit = hide_from_compiler(1 << tap);
    !on!(uses.rules)
        || context.search.candidates & bit != 0
            && inspect::passes_checks(frame, context, classify::rule_at(bit)) != 0
}

#[inline(always)]
fn wants(tap: Slot<Tap>, Context { trace, .. }: &Context) -> bool {
    let allows = |wanted: Slot<u32>, actual: u32| [0, actual].contains(&wanted.load());
    member!(tap, outcomes).load().wrapping_shr(Outcome::split(trace.outcome).0) & 1 != 0
        && allows(member!(tap, interface), trace.interface.into())
        && (allows(member!(tap, rule), trace.rule)
            || member!(tap, continued).load() & trace.continued != 0)
}

#[inline(always)]
fn is_due(tap: Slot<Tap>, unsampled: Slot<u64>) -> bool {
    let count = unsampled.load() + 1;
    let is_due = count >= member!(tap, sample).load().into();
    unsampled.store(if is_due { 0 } else { count });
    is_due
}

/// False if the ring is full.
#[inline(always)]
fn copy(tap: Slot<Tap>, scratch: Slot<Scratch>, frame: &Frame, context: &Context) -> bool {
    // A rewrite may have changed the length.
    let length = frame.total_length();
    member!(scratch, record).store(Record {
        time: monotonic_nanoseconds(),
        length,
        trace: context.trace,
        cpu: cpu(),
        serial: member!(tap, serial).load(),
    });
    send_record(scratch, frame, length.min(member!(tap, snap_length).load().into()))
}
