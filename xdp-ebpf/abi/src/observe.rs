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
    /// A bit for each wanted outcome, by its counter. Zero turns the tap off.
    pub outcomes: u64,
    /// An interface's slot, or zero for all.
    pub interface: u32,
    /// A rule's slot plus one, or zero for all.
    pub rule: u32,
    /// Capture one packet in this many.
    pub sample: u32,
    pub snap_length: u32,
    /// Copied into each record, so that the daemon can discard records of an earlier capture.
    pub serial: u32,
    pub unused: u32,
    /// Counted by the program: packets for which the ring had no room.
    pub skipped: u64,
    /// If `rule` is a `continue` rule, its bit in [`Trace::continued`].
    pub continued: u64,
}

/// What happened to one packet. In the ring buffer, the start of the frame follows it.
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

/// A per-CPU buffer in which a record is assembled.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Scratch {
    /// For each tap, the matching packets since the last one that it captured.
    pub unsampled: [u64; TAPS],
    pub record: Record,
    pub frame: [u8; MAX_SNAP_LENGTH],
}
