//! The map of compiled rules: a [`Control`] block, and then some *banks* of equal size.
//!
//! A bank holds one version of the policy, in which records refer to each other by offset. A change
//! is written to a bank that no packet reads, and then each link's [`Selector`] is pointed at it.
//!
//! Each field of a packet selects a *row*: the rules that this value satisfies, as bits. The rules
//! that match are the AND of the rows. Up to 64 rules, a row is one word. Beyond that it is a
//! [`WideRow`], whose summary lets the program skip the chunks that cannot match.

use bytemuck::{Pod, Zeroable};

use crate::context::LINKS;
use crate::fields::{FIELDS, Field};
use crate::trie::Root;

/// The built-in set whose sources are dropped ahead of every rule.
pub const BLOCK_SET: &str = "block";

pub const MAX_RULES: usize = 16_384;
pub const MAX_WORDS: usize = MAX_RULES / 64;
pub const MAX_LIMITS: usize = 4;
/// Rules that a packet can match in the tables and still get past: those with `continue`, and those
/// with tests that are left to the inspection stage.
pub const MAX_CONTINUE_RULES: usize = 64;
pub const MAX_TESTED_RULES: usize = 1024;
pub const MAX_POOLS: usize = 256;
/// Of all banks together. The verifier allows variable offsets below twice this.
pub const MAX_BYTES: usize = 1 << 28;
/// Bytes after the last bank, so that the verifier sees that any record or table fits.
pub const TAIL_BYTES: usize = 8192;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Control {
    pub constants: Constants,
    /// By the link's number.
    pub selectors: [Selector; LINKS as usize],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Constants {
    /// Always zero, which the verifier does not know.
    pub zero: u64,
    /// Keys the flow and limiter hashes.
    pub secret: [u64; 3],
    /// The position of a lone bit, by [`bit_slot`].
    pub bit_positions: [u8; 64],
}

pub const FIRST_BANK: usize = size_of::<Control>().next_multiple_of(64);

/// The offset of an [`Interface`] from the first bank, with flags in its low bits. A packet reads it
/// once, so it sees one version of the policy whole.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Selector(pub u32);

impl Selector {
    /// The set `block` has entries. The first ban thus needs no new program.
    pub const BANS: u32 = 1;
    /// A capture wants this interface's packets.
    pub const OBSERVED: u32 = 2;
    /// Someone reads the sampler.
    pub const SAMPLED: u32 = 4;
    /// Only in a packet's context: the sampler's first step has picked it.
    pub const PICKED: u32 = 8;
}

/// What differs between the interfaces that share a program.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Interface {
    /// The rules that apply to it: a row of one word, or the offset of a wide one.
    pub row: u64,
    /// Where its outcomes are counted.
    pub slot: u32,
    /// For routing: the device's index and MAC address, and the constants below.
    pub index: u32,
    pub mac: [u16; 3],
    pub routing: u16,
    pub default: Action,
    pub malformed: Action,
    /// The offset of its [`Action`].
    pub neighbors: u64,
}

impl Interface {
    /// The kernel may forward what arrives here, as far as a route lookup would not tell.
    pub const ROUTES_IPV4: u16 = 1;
    pub const ROUTES_IPV6: u16 = 2;
    /// `rp_filter` is on, and it is strict.
    pub const ROUTED_SOURCES: u16 = 4;
    pub const STRICT_SOURCES: u16 = 8;
}

/// The start of a bank. The fields' tables and the rules' actions follow it at fixed offsets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Directory {
    /// The offsets of the rows for the source's sets and the destination's, by class.
    pub set_rows: [u32; 2],
    /// The offset of each class's sets as a `u64` of bits, if a rule has [`Exceptions`].
    ///
    /// [`Exceptions`]: crate::inspection::Exceptions
    pub class_sets: u64,
    /// The best priority in each chunk.
    pub chunk_priorities: [u16; CHUNKS],
}

/// 257 rows of one word, rounded up to cache lines.
const FIELD_TABLE_BYTES: usize = (257 * 8usize).next_multiple_of(64);
const FIRST_FIELD_TABLE: usize = size_of::<Directory>().next_multiple_of(64);
/// The offset of the rules' actions: by position, or up to 64 rules by [`bit_slot`].
pub const ACTIONS: usize = FIRST_FIELD_TABLE + FIELDS * FIELD_TABLE_BYTES;

/// The offset of the table that [`Field::lookup`] describes. An entry is a row of one word, or the
/// `u32` offset of a wide one.
pub const fn field_table(field: Field) -> usize {
    FIRST_FIELD_TABLE + field as usize * FIELD_TABLE_BYTES
}

/// The table of an address. Either part may be all zeros, if no rule names one of its kind.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct AddressTable {
    pub ipv4: Ranges,
    /// For IPv6 and for MACs, a trie of row numbers.
    pub root: Root,
    /// The offset of those [`AddressRow`]s. The first is for an address that no rule names.
    pub rows: u32,
}

/// All IPv4 addresses, as sorted ranges that have one row each. An address's first bits say where a
/// bisection starts. That always takes the same number of steps, so it has no branch to mispredict.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Ranges {
    /// The offset of the `u32` number of a range for each value of `address >> shift`.
    pub starts: u32,
    pub shift: u32,
    /// A power of two: half as many ranges as a bisection has to cover.
    pub first_step: u32,
    /// The offsets of each range's last address, and of its [`AddressRow`].
    pub lasts: u32,
    pub rows: u32,
}

impl Ranges {
    pub const MAX_STEPS: u32 = (MAX_BYTES / size_of::<AddressRow>()).ilog2();
}

/// Gives each of the 64 one-bit words its own number below 64, by a de Bruijn sequence.
#[inline(always)]
pub const fn bit_slot(lone_bit: u64) -> usize {
    (lone_bit.wrapping_mul(0x03F7_9D71_B4CB_0A89) >> 58) as usize
}

/// A row's bits for a run of rules, which are in the order of their priority.
pub type Chunk = [u64; CHUNK_WORDS];
pub const CHUNK_WORDS: usize = 4;
pub const CHUNK_RULES: usize = CHUNK_WORDS * 64;
pub const CHUNKS: usize = MAX_RULES / CHUNK_RULES;

/// Rows share the chunks in which they agree.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct WideRow {
    /// A bit for each chunk that has a rule.
    pub summary: u64,
    /// The offset of each [`Chunk`]. The row may end with the last one that the policy has.
    pub chunks: [u32; CHUNKS],
}

/// An address's row: a wide one that many addresses share, but for one chunk. Most prefixes are in
/// one rule, so this keeps the tables of a large policy in the cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct AddressRow {
    /// As in a wide row. Up to 64 rules, this is the whole row.
    pub summary: u64,
    /// The offset of a [`WideRow`].
    pub shared: u32,
    pub own: OwnChunk,
}

/// A chunk's number and its offset.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct OwnChunk(u32);

impl OwnChunk {
    pub const NONE: Self = Self::new(CHUNKS, 0);
    const OFFSETS: u32 = (MAX_BYTES / size_of::<Chunk>()) as u32;

    pub const fn new(number: usize, offset: u32) -> Self {
        Self(number as u32 * Self::OFFSETS + offset / size_of::<Chunk>() as u32)
    }

    #[inline(always)]
    pub const fn number(self) -> u32 {
        self.0 / Self::OFFSETS
    }

    #[inline(always)]
    pub const fn offset(self) -> u32 {
        self.0 % Self::OFFSETS * size_of::<Chunk>() as u32
    }
}

/// What to do with a packet: a rule's action, or one of an interface's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Action {
    /// The rule's place in the policy. The lowest match wins.
    pub priority: u16,
    /// The rule's counter and limiter slot.
    pub slot: u16,
    /// An [`ActionKind`].
    pub kind: u8,
    /// Not zero if it is for the inspection stage to take. A rule then has [`Extras::checks`].
    pub is_inspected: u8,
    pub limit_count: u8,
    pub has_mark: u8,
    /// The offset of a [`Target`]. For another program, its slot or [`Target::NOWHERE`].
    pub target: u32,
    /// The offset of the [`Extras`], which the [`Limit`]s follow.
    pub extras: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Extras {
    pub mark: u32,
    /// The offset of the [`Checks`](crate::inspection::Checks).
    pub checks: u32,
    /// Like [`Limit::identity`], for all of them. Zero if one bans, and so has to see every packet.
    pub limits_identity: u64,
}

/// Calls a macro with every kind of action.
#[macro_export]
macro_rules! action_kinds {
    ($apply:ident) => {
        $apply! { Pass Drop Tx Route Xsk Cpu Forward Program Reject Continue }
    };
}

macro_rules! define {
    ($($kind:ident)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ActionKind {
            $($kind),+
        }

        impl ActionKind {
            pub const ALL: [Self; [$(Self::$kind),+].len()] = [$(Self::$kind),+];
        }
    };
}

action_kinds!(define);

impl Action {
    #[inline(always)]
    pub const fn is(&self, kind: ActionKind) -> bool {
        self.kind == kind as u8
    }
}

/// A pool or a forward.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Target {
    /// One of the constants below.
    pub balance: u16,
    /// Its counter of turns, its steering slot or its broadcast map, as `balance` needs.
    pub state: u16,
    pub bucket_count: u32,
    /// The offset of the buckets: each a CPU number or a device slot, as `u16`.
    pub buckets: u32,
    /// The offset of a bit for each UDP port that carries a tunnel. Zero to hash outer headers.
    pub tunnel_ports: u32,
    /// The offset of a [`Rewrite`], or zero.
    pub rewrite: u32,
    /// The offset of an [`Admission`](crate::queues::Admission), or zero.
    pub admission: u32,
}

pub const GENEVE_PORT: u16 = 6081;
pub const GTP_U_PORT: u16 = 2152;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Rewrite {
    /// The destination and source MAC become `old & keep | new`.
    pub keep: [u32; 3],
    pub new: [u32; 3],
    pub pop_vlan: u32,
    /// The tag to add, as it goes on the wire, or zero.
    pub push_vlan: u32,
}

impl Target {
    /// There is one bucket, so nothing to work out.
    pub const SINGLE: u16 = 0;
    pub const ROUND_ROBIN: u16 = 1;
    pub const BROADCAST: u16 = 2;
    pub const FLOW: u16 = 3;
    pub const SOURCE: u16 = 4;
    pub const ADAPTIVE: u16 = 5;
    pub const FIRST_HASHED: u16 = Self::FLOW;
    /// A bucket value that no redirect map holds.
    pub const NOWHERE: u16 = u16::MAX;

    pub const fn is_hashed(&self) -> bool {
        self.balance >= Self::FIRST_HASHED
    }
}

/// A rate limit. Times are in ticks; see [`crate::ledger::TICKS_PER_NANOSECOND`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Limit {
    /// Differs between limits, and stays the same for one that a reload leaves alone.
    pub identity: u64,
    pub packet_cost: u64,
    /// Scaled up by [`Limit::BYTE_COST_SHIFT`] bits.
    pub byte_cost: u64,
    /// The time that a whole burst costs.
    pub burst: u64,
    /// One of the constants below.
    pub per: u64,
    /// The bits of an address that tell buckets apart.
    pub mask4: u64,
    pub mask6: [u64; 2],
}

impl Limit {
    pub const BYTE_COST_SHIFT: u32 = 12;
    pub const PER_RULE: u64 = 0;
    pub const PER_SOURCE: u64 = 1;
    pub const PER_DESTINATION: u64 = 2;
}

/// What a leaf of the sets' trie says of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership(pub u32);

impl Membership {
    /// A class stands for one combination of sets. Class 0 is none of them.
    pub const fn new(class: u32, blocked: bool) -> Self {
        Self(class << 1 | blocked as u32)
    }

    #[inline(always)]
    pub const fn class(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub const fn blocked(self) -> bool {
        self.0 & 1 != 0
    }
}
