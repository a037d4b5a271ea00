//! Feeds varied frames to another program, since a test run by itself repeats a single one.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_PASS};
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::{Array, PerCpuArray, ProgramArray};
use aya_ebpf::programs::XdpContext;

use crate::layout::{Cursor, FLAGS_OFFSET, LAP, PAGE, PATCH_OFFSET, Page};
use crate::sys;

// The benchmark sizes the maps when it loads them.
#[map]
static PATCHES: Array<Page> = Array::with_max_entries(1, 0);
#[map]
static CURSOR: PerCpuArray<Cursor> = PerCpuArray::with_max_entries(1, 0);
#[map]
static LAPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
// A tail call cannot go between programs with and without multi-buffer support.
#[map]
static SUBJECT: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static SUBJECT_FRAGS: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[xdp]
pub fn drive(context: XdpContext) -> u32 {
    hand_over(&context, &SUBJECT)
}

#[xdp(frags)]
pub fn drive_frags(context: XdpContext) -> u32 {
    hand_over(&context, &SUBJECT_FRAGS)
}

#[xdp(frags)]
pub fn pass_frags(_: XdpContext) -> u32 {
    XDP_PASS
}

#[inline(always)]
fn hand_over(context: &XdpContext, subject: &ProgramArray) -> u32 {
    if next_frame(context).is_some() {
        sys::tail_call(subject, context);
    }
    XDP_ABORTED
}

#[inline(always)]
fn next_frame(context: &XdpContext) -> Option<()> {
    let (done, position) = sys::update(&CURSOR, 0, |[done, start, mask]| {
        *done += 1;
        (*done - 1, ((*done - 1 + *start) & *mask) as usize)
    })?;
    if done % LAP == 0 {
        sys::update(&LAPS, (done / LAP) as u32, |time| *time = sys::now())?;
    }
    let patch = PATCHES.get((position / PAGE) as u32)?[position % PAGE];
    sys::write(context, FLAGS_OFFSET, patch[0] as u8)?;
    sys::write(context, PATCH_OFFSET, patch)
}
