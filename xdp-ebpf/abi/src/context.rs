//! What the stages know of the packet in hand. Each CPU has one [`Context`], which outlives a tail
//! call and takes no stack.

use bytemuck::{Pod, Zeroable};

use crate::fields::FIELDS;
use crate::inspection::Inspection;
pub use crate::packet::{Address, Packet};

/// Why a packet ended as it did, for captures and explanations.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Trace {
    /// The value of an [`Outcome`](crate::outcomes::Outcome).
    pub outcome: u32,
    /// The matching rule's slot plus one, or zero.
    pub rule: u32,
    /// The CPU, the device slot, the program slot, or the index of the device that a route leads to.
    /// For a packet that gets a reply, the slot of the program that builds it.
    pub member: u32,
    /// Not zero if it took the interface's `neighbors` action in place of a drop.
    pub spared: u8,
    /// A [`State`](crate::inspection::State), or zero while no rule has asked for it.
    pub state: u8,
    /// The interface's slot, for a packet that is observed or sampled.
    pub interface: u16,
    /// A bit for each `continue` rule that it matched, by their order in the policy.
    pub continued: u64,
}

/// A search among more than 64 rules, which goes on over several calls.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Search {
    /// The chunks that are still to be read. Up to 64 rules, the rules that are still to be inspected.
    pub candidates: u64,
    /// The chunks in which every row has a rule.
    pub summary: u64,
    /// The best match so far, as its priority above its position, in 16 bits each.
    pub best: u64,
    /// The offset of the row that each field selects, and of those for the source's sets and the
    /// destination's.
    pub rows: [u32; FIELDS.next_multiple_of(2)],
    pub set_rows: [u32; 2],
}

/// What outlasts a packet, for the limits' sake.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RecentLimits {
    /// The clock's last reading in ticks, the jiffy that it was in, and whether this packet took it.
    pub time: u64,
    pub jiffy: u64,
    pub is_exact: u64,
    /// By a rule's slot, how often its total has refused a packet in this jiffy.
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
    /// The link's [`Selector`](crate::tables::Selector), as the packet found it.
    pub selector: u32,
    pub packet: Packet,
    pub trace: Trace,
    /// The packet inside a tunnel while its flow is hashed, or the one that an ICMP error quotes.
    pub inner: Packet,
    pub search: Search,
    pub inspection: Inspection,
    pub limits: RecentLimits,
}

/// The version of what entry programs rely on: this size, an [`Arrival`] at its start, and the link's
/// number as its place in the program array. A daemon refuses to adopt links of another version.
pub const ENTRY_LAYOUT: u32 = 1;
pub type ContextRoom = [u64; 256];

/// Room for the links of an old and a new policy side by side.
pub const LINKS: u32 = 1024;
/// The program array has each link's first stage, then the observer, then other stages.
pub const OBSERVER_SLOT: u32 = LINKS;
pub const PROGRAM_SLOTS: u32 = 4 * LINKS;
