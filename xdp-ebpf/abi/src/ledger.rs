//! Counters, limiter state and redirect maps: what stays pinned through reloads and upgrades.
//!
//! The arrays have unused positions, so that a new counter needs no new layout. Nor is the length of a
//! per-CPU array of counters part of the layout: those grow with the policy.

use bytemuck::{Pod, Zeroable};

/// The version in the name of the ledger's folder. Raise it when a tracepoint program, or a map that
/// one uses, changes. That starts all counters from zero. Other maps have versions of their own.
pub const LAYOUT: u32 = 1;

/// Interfaces and forward devices, with room for an old and a new policy side by side.
pub const DEVICE_SLOTS: u32 = 1024;
/// Holds what devices counted before their slot was reused, so that the ledger still balances.
pub const RETIRED_SLOT: u32 = 0;
pub const RULE_SLOTS: u32 = 2 * crate::tables::MAX_RULES as u32;

/// A cpumap's queue size or a devmap's device index, and then a program, of which xdpd uses none.
pub type RedirectTarget = [u32; 2];
/// A slot's owner: a device's name, or a hash of a rule's or a pool's. All zeros when the slot is free.
pub type SlotKey = [u8; 16];

/// When the ledger was started, in Unix milliseconds, and the inode of its network namespace.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Origin {
    pub started_at: i64,
    pub namespace: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

/// Counters for each interface, by [`Outcome::counter`](crate::outcomes::Outcome::counter).
pub const OUTCOMES: usize = 48;
pub type Outcomes = [Traffic; OUTCOMES];

/// Where the kernel reported an error number.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorSite {
    RedirectCpu,
    RedirectForward,
    DevmapTransmit,
    TxTransmit,
    RedirectRoute,
    RedirectXsk,
}

pub const ERROR_SITES: usize = 6;

/// The error numbers that are counted apart. Any other takes the position after them.
pub const ERRNOS: [(i32, &str); 11] = [
    (2, "ENOENT"),
    (6, "ENXIO"),
    (12, "ENOMEM"),
    (16, "EBUSY"),
    (22, "EINVAL"),
    (28, "ENOSPC"),
    (75, "EOVERFLOW"),
    (90, "EMSGSIZE"),
    (95, "EOPNOTSUPP"),
    (100, "ENETDOWN"),
    (105, "ENOBUFS"),
];
pub const ERRNO_POSITIONS: usize = ERRNOS.len() + 1;

/// XDP's five verdicts by number, and then any other value.
pub const EXCEPTION_ACTIONS: usize = 6;

/// Frames handed over in bulks, to a queue or a driver.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Bulks {
    pub accepted: u64,
    pub dropped: u64,
    pub bulks: u64,
}

/// What one receiving CPU has offered to one CPU's queue.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Offers {
    pub counts: Bulks,
    /// Not zero while a packet of an adaptive pool may be waiting in a bulk, short of the queue.
    pub unflushed: u64,
}

/// What the XDP program on one CPU has kept from one CPU's queue, since it looked full.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Congestion {
    pub dropped: u64,
    pub spilled: u64,
}

/// Room for the spilling pools of an old and a new policy side by side.
pub const SPILL_SLOTS: u32 = 2 * crate::tables::MAX_POOLS as u32;

/// The most packets in a bulk for a cpumap queue.
pub const CPUMAP_BULK: u32 = 8;

/// Flows hash to this many buckets.
pub const BUCKETS: usize = 4096;
/// Room for the adaptive pools of an old and a new policy side by side.
pub const STEERING_SLOTS: u32 = 32;

/// An adaptive pool's buckets.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Steering {
    /// Each has a CPU in its low 16 bits and a packet count above. One atomic add both counts a
    /// packet and reads its CPU, so a swap that finds the count unchanged has raced with none.
    pub buckets: [u64; BUCKETS],
    pub moves: u64,
}

impl Steering {
    pub const PACKET: u64 = 1 << 16;
}

/// What the tracepoints saw happen to one interface's packets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Events {
    pub errors: [[u64; ERRNO_POSITIONS]; ERROR_SITES],
    /// Those of the forward and route errors that happened in generic mode.
    pub generic_errors: u64,
    /// Counted by the XDP program: packets for whose mark the driver had no room.
    pub mark_failures: u64,
    pub exceptions: [u64; EXCEPTION_ACTIONS],
    pub tx: Bulks,
    /// Transmits to a device that has no counters of its own.
    pub other_egress: Bulks,
}

/// One interface's marks. Those that are set and never delivered were lost on the way to TC.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Marks {
    pub set: u64,
    pub delivered: u64,
}

/// Not zero at the [`next_hop_flag`] of each neighbour that `route` has sent to lately.
pub type NextHops = [u8; 4096];

/// Takes the last four bytes of a MAC address, as they lie in memory.
#[inline(always)]
pub const fn next_hop_flag(mac_end: u32) -> usize {
    (mac_end.wrapping_mul(0x9E37_79B1) >> (32 - size_of::<NextHops>().ilog2())) as usize
}

/// What a route lookup does not tell, summed up by the daemon. All zeros until it has read the routes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteSummary {
    /// The smallest `mtu` of any route out of a device, by its index modulo the length. A lookup
    /// heeds only those that are locked, and the kernel all.
    pub mtus: [u16; 256],
    /// A bit for each IPv4 /16 without a local or a broadcast route. A lookup gives one answer for
    /// those and for no route at all.
    pub foreign: [u8; 8192],
}

/// The key of a route's egress. In generic mode any device can be one, so that has keys of its own.
#[inline(always)]
pub const fn route_key(index: u32, from_generic: bool) -> u32 {
    index | (from_generic as u32) << 31
}

/// The work of one CPU's cpumap thread.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Thread {
    pub processed: u64,
    pub alloc_failures: u64,
    pub schedules: u64,
}

/// Tells the tracepoints whose packet it is, given a program id.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ProgramOwner {
    pub slot: u32,
    pub generic: u32,
}

/// Tells the tracepoints what a device is to this daemon, given its index.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct DeviceRole {
    /// The slot of the interface whose program runs here, or zero.
    pub ingress: u32,
    /// The slot under which it is a forward target, or zero.
    pub egress: u32,
}

/// The key of the transmit counters between two device slots.
pub const fn device_pair(ingress: u32, egress: u32) -> u32 {
    ingress * DEVICE_SLOTS + egress
}

/// One token bucket, kept as the time at which it will be full again.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Bucket {
    /// A hash of the limit and the source. Its lowest bit is [`Bucket::SEEN_AGAIN`].
    pub owner: u64,
    /// In ticks of the monotonic clock.
    pub full_at: u64,
}

impl Bucket {
    /// Set by an owner's second packet, which a source of a spoofed flood rarely sends.
    pub const SEEN_AGAIN: u64 = 1;
}

/// Ticks are finer than nanoseconds, because a small frame takes only a few of those at 100 Gbit/s.
pub const TICKS_PER_NANOSECOND: u64 = 16;

/// A cache line of buckets. Line N belongs to rule slot N; sources share the lines after those.
pub type BucketLine = [Bucket; crate::tables::MAX_LIMITS];
pub const SOURCE_LINES: u32 = 1 << 18;

/// The line in which an address has its bucket, by [`Bucket::owner`].
#[inline(always)]
pub const fn line_of(owner: u64) -> u32 {
    RULE_SLOTS + (owner >> 32) as u32 % SOURCE_LINES
}
