//! The *ledger*: counters, limiter state and redirect maps, pinned through reloads and upgrades.
//!
//! The arrays have spare positions, so a new counter needs no new layout. The number of entries in
//! a per-CPU array of counters is not part of the layout either: it grows with the policy.

use bytemuck::{Pod, Zeroable};

/// The version in the name of the ledger's folder. Raise it when a tracepoint program or one of its
/// maps changes. That resets all counters. Other maps have versions of their own.
pub const LAYOUT: u32 = 1;

/// Slots for interfaces and `forward:` devices: enough for an old and a new policy at once.
pub const DEVICE_SLOTS: u32 = 1024;
/// A device's counts move here before its slot is reused, so that the totals still add up.
pub const RETIRED_SLOT: u32 = 0;
pub const RULE_SLOTS: u32 = 2 * crate::tables::MAX_RULES as u32;

/// A cpumap or devmap value: a queue size or an ifindex, and then a program, which is never set.
pub type RedirectTarget = [u32; 2];
/// A slot's owner: a device's name, or a hash of a rule's or a pool's name. Zeros mean free.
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

/// The number of counters for each interface. `Outcome::counter` gives the index.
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

const ERROR_SITES: usize = 6;

/// The error numbers that have their own counter. All others share one more counter after these.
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
const ERRNO_POSITIONS: usize = ERRNOS.len() + 1;

/// One counter for each of XDP's five verdicts, and one for any other value.
pub const EXCEPTION_ACTIONS: usize = 6;

/// Counts the frames that the kernel hands to a queue or a driver in batches, which it calls bulks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Bulks {
    pub accepted: u64,
    pub dropped: u64,
    pub bulks: u64,
}

/// What one receiving CPU has tried to put into one target CPU's queue.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Offers {
    pub counts: Bulks,
    /// Not zero while a packet of an adaptive pool may be in a bulk that is not yet in the queue.
    pub unflushed: u64,
}

/// The packets that one receiving CPU held back because one target CPU's queue looked full.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Congestion {
    pub dropped: u64,
    pub spilled: u64,
}

/// Slots for pools that spill: enough for an old and a new policy at once.
pub const SPILL_SLOTS: u32 = 2 * crate::tables::MAX_POOLS as u32;

/// The most packets in a bulk for a cpumap queue.
pub const CPUMAP_BULK: u32 = 8;

/// Flows hash to this many buckets.
pub const BUCKETS: usize = 4096;
/// Slots for adaptive pools: enough for an old and a new policy at once.
pub const STEERING_SLOTS: u32 = 32;

/// An adaptive pool's buckets.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Steering {
    /// A CPU in the low 16 bits, and a packet count above. One atomic add counts a packet and reads
    /// its CPU, so the daemon's compare-and-swap moves a bucket only if no packet came meanwhile.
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
    /// How many of the `forward:` and `route` errors happened in generic mode.
    pub generic_errors: u64,
    /// Counted by the XDP program: packets whose driver left no metadata room for the mark.
    pub mark_failures: u64,
    pub exceptions: [u64; EXCEPTION_ACTIONS],
    pub tx: Bulks,
    /// Transmits to a device that has no counters of its own.
    pub other_egress: Bulks,
}

/// One interface's counts of marks. `set - delivered` were lost between XDP and TC.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Marks {
    pub set: u64,
    pub delivered: u64,
}

/// A flag for each neighbour that `route` has recently sent to, indexed by [`next_hop_flag`].
pub type NextHops = [u8; 4096];

/// Hashes the last four bytes of a MAC address, read in native byte order.
#[inline(always)]
pub const fn next_hop_flag(mac_end: u32) -> usize {
    (mac_end.wrapping_mul(0x9E37_79B1) >> (32 - size_of::<NextHops>().ilog2())) as usize
}

/// Routing facts that a FIB lookup does not return. All zeros until the daemon fills them in.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteSummary {
    /// The smallest `mtu` of any route out of a device, by ifindex modulo 256. A FIB lookup obeys
    /// only a locked route MTU, whereas the kernel's own forwarding obeys every one.
    pub mtus: [u16; 256],
    /// A bit for each IPv4 /16 that has no local or broadcast route. A FIB lookup cannot tell such
    /// routes from a missing one.
    pub foreign: [u8; 8192],
}

/// A device's key in `ROUTES`. Generic mode can send to any device, so it has separate keys.
#[inline(always)]
pub const fn route_key(index: u32, from_generic: bool) -> u32 {
    index | (from_generic as u32) << 31
}

/// The most VLAN devices that `route` forwards to and from.
pub const MAX_VLANS: u32 = 8192;

/// A VLAN device on an interface of the policy. It is stored twice: under its own index, and under
/// [`Vlan::arrival_key`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Vlan {
    pub index: u32,
    /// The index of the device below it.
    pub parent: u32,
    /// Its tag as it goes on the wire.
    pub tag: u32,
    /// As in an [`Interface`](crate::tables::Interface).
    pub mac: [u16; 3],
    pub routing: u16,
}

impl Vlan {
    /// The key for a frame that arrives with `tag` on the interface with this device slot.
    #[inline(always)]
    pub const fn arrival_key(slot: u32, tag: u32) -> u32 {
        let [protocol, _, high, low] = tag.to_ne_bytes();
        // 802.1Q starts with 0x81, and 802.1ad with 0x88.
        1 << 31 | slot << 13 | (protocol as u32 & 1) << 12 | (high as u32 & 15) << 8 | low as u32
    }
}

/// The work of one CPU's cpumap thread.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Thread {
    pub processed: u64,
    pub alloc_failures: u64,
    pub schedules: u64,
}

/// Tells the tracepoints which interface a program id belongs to.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ProgramOwner {
    pub slot: u32,
    pub generic: u32,
}

/// Tells the tracepoints how this daemon uses the device with some ifindex.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct DeviceRole {
    /// The slot of the interface whose program runs on this device, or zero.
    pub ingress: u32,
    /// The device's slot as a `forward:` target, or zero.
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
    /// Set by an owner's second packet. Buckets without it, mostly spoofed, are evicted first.
    pub const SEEN_AGAIN: u64 = 1;
}

/// Ticks are finer than nanoseconds because a small frame takes only a few ns at 100 Gbit/s.
pub const TICKS_PER_NANOSECOND: u64 = 16;

/// A cache line of buckets. Line N is for rule slot N. Per-address buckets hash to the lines after.
pub type BucketLine = [Bucket; crate::tables::MAX_LIMITS];
pub const SOURCE_LINES: u32 = 1 << 18;

/// The line that holds a per-address bucket, given its [`Bucket::owner`].
#[inline(always)]
pub const fn line_of(owner: u64) -> u32 {
    RULE_SLOTS + (owner >> 32) as u32 % SOURCE_LINES
}
