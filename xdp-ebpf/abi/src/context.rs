//! What the stages know about the current packet. Each CPU has one [`Context`] in a map, so it
//! survives tail calls and uses no stack.

use bytemuck::{Pod, Zeroable};

use crate::fields::FIELDS;
use crate::inspection::Inspection;
pub use crate::packet::{Address, Packet};

/// The reasons for a packet's outcome, for captures and for `explain`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Trace {
    /// The value of an [`Outcome`](crate::outcomes::Outcome).
    pub outcome: u32,
    /// The matching rule's slot plus one, or zero.
    pub rule: u32,
    /// The packet's target: a CPU, a device slot, a program slot, or the egress ifindex of `route`.
    /// For a packet that gets a reply, it is the slot of the program that builds the reply.
    pub member: u32,
    /// Not zero if the packet got the interface's `neighbors` action instead of being dropped.
    pub spared: u8,
    /// A [`State`](crate::inspection::State), or zero until it has been looked up.
    pub state: u8,
    /// The interface's slot. It is set only for a packet that is captured or sampled.
    pub interface: u16,
    /// A bit for each `continue` rule that the packet matched, in the order of the policy.
    pub continued: u64,
    /// The match field `known` plus one, or zero until it has been looked up.
    pub known: u8,
    /// Not zero if the packet skips the rules that have `trickle`.
    pub is_trickled: u8,
    /// Not zero once the packet has passed a challenge, so that a second rule does not ask again.
    pub has_passed: u8,
    pub unused: u8,
    /// The slot of the program that notes a forwarded frame after its sample or capture, or zero.
    pub forwarded_slot: u32,
}

/// The state of a search among more than 64 rules, which takes several calls.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Search {
    /// A bit for each chunk still to read or, with up to 64 rules, for each rule still to inspect.
    pub candidates: u64,
    /// The AND of the rows' summaries: a bit for each chunk that may hold a match.
    pub summary: u64,
    /// The best match so far, as `priority << 16 | position`.
    pub best: u64,
    /// The offset of the row that each match field selected, and of the two rows for sets.
    pub rows: [u32; FIELDS.next_multiple_of(2)],
    pub set_rows: [u32; 2],
}

/// The rate limiter's per-CPU cache, which is kept from one packet to the next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RecentLimits {
    /// The last clock reading in ticks, its jiffy, and whether it was taken for this very packet.
    pub time: u64,
    pub jiffy: u64,
    pub is_exact: u64,
    /// How often a per-rule limit has refused a packet in this jiffy, by rule slot modulo 32.
    pub refusals: [u64; 32],
}

/// What a link's entry program writes: the link's number, and whether it is in generic mode.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Arrival(pub u32);

impl Arrival {
    pub const fn new(link: u32, generic: bool) -> Self {
        Self(link << 2 | generic as u32)
    }

    #[inline(always)]
    pub const fn link(self) -> u32 {
        self.0 >> 2
    }

    #[inline(always)]
    pub const fn is_generic(self) -> bool {
        self.0 & 1 != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Context {
    pub arrival: Arrival,
    /// The link's [`Selector`](crate::tables::Selector) at the time when the packet arrived.
    pub selector: u32,
    pub packet: Packet,
    pub trace: Trace,
    /// A second packet: the one inside a tunnel, or the one that an ICMP error quotes.
    pub inner: Packet,
    pub search: Search,
    pub inspection: Inspection,
    pub limits: RecentLimits,
    /// The state of the random numbers that choose a trickle. It advances once for each packet.
    pub dice: u64,
}

/// The version of what entry programs rely on: the size of a [`ContextArea`], the [`Arrival`] at
/// its start, and the link's number as its program slot. Links of other versions are refused.
pub const ENTRY_LAYOUT: u32 = 1;
pub type ContextArea = [u64; 256];

/// The maximum number of links: enough for an old and a new policy at once.
pub const LINKS: u32 = 1024;
/// The program array has each link's first stage, then the observer, then other stages.
pub const OBSERVER_SLOT: u32 = LINKS;
pub const PROGRAM_SLOTS: u32 = 4 * LINKS;
