//! How full each CPU's cpumap queue is, for the pools that have a `reserve` or that spill.
//!
//! The kernel does not expose the depth. So the XDP program counts the packets that it sends, and a
//! tracepoint program counts those that the CPU's thread takes. The counts can drift, so they are
//! corrected whenever a tracepoint shows the queue to be empty or full.

use bytemuck::{Pod, Zeroable};

/// Raise this when the layout of [`Queue`], or the programs' use of it, changes.
pub const LAYOUT: u32 = 1;

/// A spill looks at no more than this many of a pool's CPUs.
pub const MAX_SPILL_CHOICES: u64 = 64;

/// Two cache lines: the sending CPUs write the first, and the queue's thread writes the second.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queue {
    pub sent: u64,
    /// The queue's size, copied here by the senders for the tracepoint that sees an overflow.
    pub size: u64,
    /// These detect a stall: the last probe period in which a sender found the queue full, `taken`
    /// at that time, and the number of such periods in a row in which `taken` has not changed.
    pub full_period: u64,
    pub taken_when_full: u64,
    pub stalls: u64,
    _rest_of_line: [u64; 3],
    pub taken: u64,
    /// A snapshot of `sent` by the thread, and its time.
    pub noted_jiffy: u64,
    pub noted_sent: u64,
    _rest: [u64; 5],
}

/// A record in a bank: the limits under which a pool admits packets to its CPUs' queues.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Admission {
    /// The offset and the length of an array of [`QueueLimit`]s, indexed by CPU number.
    pub limits: u32,
    pub limit_count: u32,
    /// The offset and the length of a `u16` array of the CPUs to spill to. It may be empty.
    pub cpus: u32,
    pub cpu_count: u32,
    pub spill_slot: u32,
}

/// One CPU's entry in an [`Admission`]. All zeros for a CPU that is not in the pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct QueueLimit {
    pub size: u32,
    /// How many queue entries the pool's packets may fill, and must leave for priority traffic.
    pub max_depth: u16,
    pub reserve: u16,
}

impl QueueLimit {
    pub fn new(size: u32, reserve: u32) -> Self {
        let max_depth = Self::capacity(size).saturating_sub(reserve).max(1);
        Self { size, max_depth: max_depth as u16, reserve: reserve as u16 }
    }

    /// The entries that are always usable. The kernel frees them in batches, except in small rings.
    pub const fn capacity(size: u32) -> u32 {
        const BATCH: u32 = 16;
        if size < 2 * BATCH { size } else { size - (BATCH - 1) }
    }
}
