//! How full each CPU's queue is, for the pools that have a `reserve` or that spill.
//!
//! The kernel does not tell. So the XDP program counts what it sends, and a tracepoint program what
//! the CPU's thread takes. Either count can go wrong, so whenever the kernel shows a queue to be
//! empty or full, the counts are set to say so.

use bytemuck::{Pod, Zeroable};

/// Changing [`Queue`], or what the programs do with it, takes a new version.
pub const LAYOUT: u32 = 1;

/// Of a larger pool, a spill looks at only so many CPUs.
pub const MOST_SPILL_CHOICES: u64 = 64;

/// Two cache lines, so that the thread and the senders write to one each.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queue {
    pub sent: u64,
    /// Not zero once the kernel has found the queue full, until a sender has corrected `sent`.
    pub has_overflowed: u64,
    /// The last period in which a sender found it full, and `taken` as of then.
    pub full_period: u64,
    pub taken_when_full: u64,
    _rest_of_line: [u64; 4],
    pub taken: u64,
    /// When the thread last noted `sent`, and that count.
    pub noted_jiffy: u64,
    pub noted_sent: u64,
    _rest: [u64; 5],
}

/// In a bank: how some packets of a pool get into its queues.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Admission {
    /// The offset of a [`Room`] for each CPU number up to the pool's highest.
    pub rooms: u32,
    /// The offset of the `u16` CPUs to spill to, and how many there are, if any.
    pub cpus: u32,
    pub cpu_count: u32,
    pub spill_slot: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Room {
    /// What the queue is sure to hold, and how much of that these packets may fill.
    pub capacity: u16,
    pub limit: u16,
}

impl Room {
    /// The kernel frees a ring's places so many at a time, unless the ring is under twice that.
    pub const RING_BATCH: u32 = 16;

    pub fn new(queue_size: u32, reserve: u32) -> Self {
        let unfreed = if queue_size < 2 * Self::RING_BATCH { 0 } else { Self::RING_BATCH - 1 };
        let capacity = queue_size - unfreed;
        Self { capacity: capacity as u16, limit: capacity.saturating_sub(reserve).max(1) as u16 }
    }
}
