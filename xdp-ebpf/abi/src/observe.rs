//! What the program tells the daemon about single packets, for captures.

use bytemuck::{Pod, Zeroable};

use crate::context::Trace;

/// Captures that can run at once.
pub const TAPS: usize = 8;
pub const MAX_SNAP_LENGTH: usize = 16_384;

/// Which packets one capture wants.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tap {
    /// A bit for each outcome's counter. With none, the tap is off.
    pub outcomes: u32,
    /// An interface's slot, or zero for all.
    pub interface: u32,
    /// A rule's slot plus one, or zero for all.
    pub rule: u32,
    /// One packet in so many is taken.
    pub sample: u32,
    pub snap_length: u32,
    /// Goes into each record, so that one meant for an earlier capture is recognised.
    pub serial: u32,
    /// Counted by the program: packets for which the ring had no room.
    pub skipped: u64,
    /// If `rule` is a `continue` rule, its bit in [`Trace::continued`].
    pub continued: u64,
}

/// One packet's fate. In the ring, the start of the frame follows it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Record {
    /// By the monotonic clock, in nanoseconds.
    pub time: u64,
    pub trace: Trace,
    pub length: u64,
    pub cpu: u32,
    pub serial: u32,
}

/// Each CPU's room for putting a record together.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Scratch {
    /// Packets that each tap has let go by since it last took one.
    pub passed_over: [u64; TAPS],
    pub record: Record,
    pub frame: [u8; MAX_SNAP_LENGTH],
}
