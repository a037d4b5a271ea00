//! Decides from a queue's depth whether a packet joins it, spills to another CPU, or is dropped.

use xdpd_abi::context::Context;
use xdpd_abi::queues::{Admission, MAX_SPILL_CHOICES, Queue, QueueLimit};
use xdpd_abi::tables::{Selector, Target};

use crate::parse::fields::Fields;
use crate::sys::barriers::not_unrolled;
use crate::sys::frame::Frame;
use crate::sys::kernel::jiffies;
use crate::sys::maps::{CONGESTION, QUEUES, SPILLS, Values};
use crate::sys::masks::mask_if_negative;
use crate::sys::programs::global_fn;
use crate::sys::settings::{on, rarely};
use crate::sys::slot::{Slot, member};
use crate::sys::tables::{Bank, hide_from_verifier};

/// A lost tracepoint event can make a queue look full. So a full queue that has not moved for this
/// many jiffies gets one probe packet, which wakes its thread to correct the counts.
const PROBE_PERIOD: u64 = 32;
/// After this many stalled periods, assume that the queue's events are lost, and stop dropping its
/// packets. Events are lost when the queue's thread has left a CPU that went offline.
const MAX_STALLS: u64 = 4;
const REFUSED: u32 = u32::MAX;

/// Returns the final CPU for a packet that was steered to `cpu`, or `None` to drop it.
#[inline(always)]
pub fn admit<'f>(packet: &mut impl Fields<'f>, target: &Target, cpu: u32) -> Option<u32> {
    if !rarely!(uses.queues) || target.admission == 0 {
        return Some(cpu);
    }
    let (frame, context) = packet.context();
    let cpu = claim_place(frame, context, target.admission.into(), cpu.into());
    if let Some(trace) = packet.trace() {
        trace.member = cpu;
    }
    (cpu != REFUSED).then_some(cpu)
}

global_fn! {
    fn claim_place as xdpd_admit(_frame: &Frame, context: &mut Context, admission, cpu) {
        // `explain` reports what would happen if the queue had room.
        if !on!(uses.queues) || on!(test_run.on) {
            return cpu as u32;
        }
        let bank = Bank::of(Selector(context.selector));
        place(bank, bank.at(admission), cpu as u32).unwrap_or(cpu as u32)
    }
}

/// Returns `None` for a CPU outside the pool, which an adaptive pool may choose during a change.
#[inline(always)]
fn place(bank: Bank, admission: &Admission, cpu: u32) -> Option<u32> {
    let (queue, limit) = (QUEUES.slot(cpu)?, limit_of(bank, admission, cpu));
    (cpu < admission.limit_count && limit.size != 0).then_some(())?;
    if member!(queue, size).load() != limit.size.into() {
        member!(queue, size).store(limit.size.into());
    }
    if depth(queue) >= limit.max_depth.into() && !is_due_for_probe(queue) {
        let congestion = CONGESTION.slot(cpu)?;
        if let Some(other) = emptiest(bank, admission, cpu) {
            member!(congestion, spilled).count(1);
            SPILLS.slot(admission.spill_slot)?.count(1);
            member!(QUEUES.slot(other)?, sent).fetch_add(1);
            return Some(other);
        }
        // Drop only to protect a reserve. Otherwise let the kernel, which knows the depth, decide.
        if limit.reserve != 0 && member!(queue, stalls).load() < MAX_STALLS {
            member!(congestion, dropped).count(1);
            return Some(REFUSED);
        }
    }
    member!(queue, sent).fetch_add(1);
    Some(cpu)
}

#[inline(always)]
fn limit_of(bank: Bank, admission: &Admission, cpu: u32) -> &'static QueueLimit {
    bank.at(u64::from(admission.limits) + u64::from(cpu) * size_of::<QueueLimit>() as u64)
}

#[inline(always)]
fn depth(queue: Slot<Queue>) -> u64 {
    let depth = member!(queue, sent).load().wrapping_sub(member!(queue, taken).load());
    depth & !mask_if_negative(depth)
}

#[inline(always)]
fn is_due_for_probe(queue: Slot<Queue>) -> bool {
    let (period, last) = (jiffies() / PROBE_PERIOD, member!(queue, full_period));
    if last.load() == period || last.swap(period) == period {
        return false;
    }
    let (taken, stalls) = (member!(queue, taken).load(), member!(queue, stalls));
    let has_stalled = member!(queue, taken_when_full).swap(taken) == taken;
    stalls.store(if has_stalled { stalls.load() + 1 } else { 0 });
    has_stalled
}

/// The CPU whose queue has the most room. `None` if the pool does not spill, or all are full.
#[inline(always)]
fn emptiest(bank: Bank, admission: &Admission, full: u32) -> Option<u32> {
    // The free room is in the high bits and the CPU in the low, so the maximum is the emptiest.
    let mut best = 0;
    for step in not_unrolled(MAX_SPILL_CHOICES) {
        let count = hide_from_verifier(admission.cpu_count.into());
        if step >= count {
            break;
        }
        let position = (u64::from(full) + step).checked_rem(count)?;
        let cpu = (*bank.at::<u16>(u64::from(admission.cpus) + position * 2)).into();
        let depth = depth(QUEUES.slot(cpu)?);
        let free = u64::from(limit_of(bank, admission, cpu).max_depth).wrapping_sub(depth);
        let choice = free << 16 & !mask_if_negative(free) | u64::from(cpu);
        best = hide_from_verifier(
            best ^ (best ^ choice) & mask_if_negative(u64::wrapping_sub(best, choice)),
        );
        // Stop at an empty queue: reading each further queue costs two contended cache lines.
        if depth == 0 {
            break;
        }
    }
    (best >> 16 != 0).then_some(best as u16 as u32)
}
