//! How full each CPU's queue is, for the pools that have a `reserve` or that spill.
//!
//! The kernel does not tell. So the XDP program counts what it sends, and a tracepoint program what
//! the CPU's thread takes. Either count can go wrong, so whenever the kernel shows a queue to be
//! empty or full, the counts are set to say so.

use bytemuck::{Pod, Zeroable};

/// Changing [`Queue`], or what the programs do with it, takes a new version.
pub const LAYOUT: u32 = 1;

/// Of a larger pool, a spill looks at only so many CPUs.
pub const MAX_SPILL_CHOICES: u64 = 64;

/// Two cache lines, so that the thread and the senders write to one each.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queue {
    pub sent: u64,
    /// The queue's size, as its senders last knew it.
    pub size: u64,
    /// The last period in which a sender found it full, `taken` as of then, and for how many such
    /// periods that has not moved.
    pub full_period: u64,
    pub taken_when_full: u64,
    pub stalls: u64,
    _rest_of_line: [u64; 3],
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
    /// The offset of a [`Room`] for each of the first so many CPU numbers.
    pub rooms: u32,
    pub room_count: u32,
    /// The offset of the `u16` CPUs to spill to, and how many there are, if any.
    pub cpus: u32,
    pub cpu_count: u32,
    pub spill_slot: u32,
}

/// All zeros for a CPU that is not in the pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Room {
    pub size: u32,
    /// How much of the queue these packets may fill, and how much they have to leave.
    pub limit: u16,
    pub reserve: u16,
}

impl Room {
    pub fn new(size: u32, reserve: u32) -> Self {
        let limit = Self::capacity(size).saturating_sub(reserve).max(1);
        Self { size, limit: limit as u16, reserve: reserve as u16 }
    }

    /// What a queue is sure to hold. The kernel frees the places of all but a small ring in batches.
    pub const fn capacity(size: u32) -> u32 {
        const BATCH: u32 = 16;
        if size < 2 * BATCH { size } else { size - (BATCH - 1) }
    }
}
