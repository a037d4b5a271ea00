//! The map of compiled rules: a [`Control`] block, and then some *banks* of equal size.
//!
//! A bank holds one version of the policy, in which records refer to each other by offset. A change
//! is written to a bank that no packet reads, and then each link's [`Selector`] is pointed at it.
//!
//! Each match field's value selects a *row*: a bit vector of the rules that match the value. The
//! AND of a packet's rows gives its matching rules. With up to 64 rules, a row is one word. With
//! more it is a [`WideRow`], whose summary lets the program skip the chunks that cannot match.

use bytemuck::{Pod, Zeroable};

use crate::context::LINKS;
use crate::fields::{FIELDS, Field};
use crate::trie::Root;

/// The built-in set whose sources are dropped ahead of every rule.
pub const BLOCK_SET: &str = "block";

pub const MAX_RULES: usize = 16_384;
pub const MAX_WORDS: usize = MAX_RULES / 64;
pub const MAX_LIMITS: usize = 4;
/// Caps on the rules that can match in the tables and still not decide the packet: `continue`
/// rules, and rules with tests that only the inspection stage can run.
pub const MAX_CONTINUE_RULES: usize = 64;
pub const MAX_TESTED_RULES: usize = 1024;
pub const MAX_POOLS: usize = 256;
/// The size limit of all banks together. The verifier's limit on variable offsets is twice this.
pub const MAX_BYTES: usize = 1 << 28;
/// Padding after the last bank, so the verifier sees that a record fits at any masked offset.
pub const TAIL_BYTES: usize = 8192;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Control {
    pub constants: Constants,
    /// Indexed by link number.
    pub selectors: [Selector; LINKS as usize],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Constants {
    /// Always zero. The verifier does not know that, which `hide_from_verifier` relies on.
    pub zero: u64,
    /// The key of the hashes for steering and rate limits.
    pub secret: [u64; 3],
    /// Maps the [`bit_slot`] of a word with one bit set to the index of that bit.
    pub bit_positions: [u8; 64],
}

pub const FIRST_BANK: usize = size_of::<Control>().next_multiple_of(64);

/// The offset of an [`Interface`] from the first bank, with flags in its low bits. A packet reads
/// its link's selector only once, so it never sees parts of two versions of the policy.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Selector(pub u32);

impl Selector {
    /// The set `block` has entries. It is a run-time flag, so the first ban needs no new program.
    pub const BANS: u32 = 1;
    /// A capture wants this interface's packets.
    pub const OBSERVED: u32 = 2;
    /// The daemon wants samples of this interface's packets.
    pub const SAMPLED: u32 = 4;
    /// Set only in a packet's context: the sampler's first step has picked this packet.
    pub const PICKED: u32 = 8;
}

/// One interface's own values. Interfaces that share a program differ only in these.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Interface {
    /// The rules that apply to this interface: a one-word row, or the offset of a [`WideRow`].
    pub row: u64,
    /// The device slot under which its outcomes are counted.
    pub slot: u32,
    /// The device's index, the MAC address that this host has on its link, and the flags below.
    /// They are set only for an interface that routes, or that carries other hosts' frames.
    pub index: u32,
    pub mac: [u16; 3],
    pub routing: u16,
    pub default: Action,
    pub malformed: Action,
    /// The offset of the [`Action`] for ARP and neighbour discovery that the policy would drop.
    pub neighbors: u64,
}

impl Interface {
    /// `route` may forward this IP family from the interface. The flags in `routing` cover what a
    /// FIB lookup does not check.
    pub const ROUTES_IPV4: u16 = 1;
    pub const ROUTES_IPV6: u16 = 2;
    /// `rp_filter` is on. The next flag says that it is in strict mode.
    pub const ROUTED_SOURCES: u16 = 4;
    pub const STRICT_SOURCES: u16 = 8;
    /// Some route may lead to a VLAN device.
    pub const HAS_VLANS: u16 = 16;
    /// The interface is a bridge's port, or has a `forward:` action.
    pub const CARRIES_OTHERS: u16 = 32;
}

/// The start of a bank. The match fields' tables and the rules' actions follow at fixed offsets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Directory {
    /// The offsets of the `[source, destination]` set rows, indexed by [`Membership::class`].
    pub set_rows: [u32; 2],
    /// The offset of a `u64` mask of sets for each class. Only rules with `Exceptions` need it.
    pub class_sets: u64,
    /// A bit for each match field that has a table only in case the guard needs it.
    pub idle_fields: u64,
    /// The lowest priority number in each chunk.
    pub chunk_priorities: [u16; CHUNKS],
}

/// 257 rows of one word, rounded up to cache lines.
const FIELD_TABLE_BYTES: usize = (257 * 8usize).next_multiple_of(64);
const FIRST_FIELD_TABLE: usize = size_of::<Directory>().next_multiple_of(64);
/// The offset of the rules' actions, indexed by position or, up to 64 rules, by [`bit_slot`].
pub const ACTIONS: usize = FIRST_FIELD_TABLE + FIELDS * FIELD_TABLE_BYTES;

/// The offset of a match field's table, which is of the kind [`Field::lookup`]. An entry is a
/// one-word row, or the `u32` offset of a [`WideRow`].
pub const fn field_table(field: Field) -> usize {
    FIRST_FIELD_TABLE + field as usize * FIELD_TABLE_BYTES
}

/// The lookup table of an address field. `ipv4` and `root` are each all zeros when unused.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct AddressTable {
    pub ipv4: Ranges,
    /// For IPv6 and MAC addresses: a trie that gives an index into `rows`.
    pub root: Root,
    /// The offset of an array of [`AddressRow`]s. Row 0 is for an address that no rule names.
    pub rows: u32,
}

/// The IPv4 space as sorted ranges, with one row each. The top bits of an address say where a
/// binary search starts. It always takes the same number of steps, so no branch is mispredicted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Ranges {
    /// The offset of a `u32` array that maps `address >> shift` to the first range to search.
    pub starts: u32,
    pub shift: u32,
    /// With the flag `range_windows`, addresses count from `window`, and all those outside the
    /// window are looked up as the first one after it.
    pub window: u32,
    pub window_size: u32,
    /// The search's first step: a power of two, and half the number of ranges that it must cover.
    pub first_step: u32,
    /// The offsets of two arrays, with each range's last address and its [`AddressRow`].
    pub lasts: u32,
    pub rows: u32,
}

impl Ranges {
    pub const MAX_STEPS: u32 = (MAX_BYTES / size_of::<AddressRow>()).ilog2();
}

/// A perfect hash (de Bruijn) from the 64 words with one bit set to the numbers 0 to 63.
#[inline(always)]
pub const fn bit_slot(lone_bit: u64) -> usize {
    (lone_bit.wrapping_mul(0x03F7_9D71_B4CB_0A89) >> 58) as usize
}

/// A row's bits for 256 rules. Within a chunk, the rules are sorted by priority.
pub type Chunk = [u64; CHUNK_WORDS];
pub const CHUNK_WORDS: usize = 4;
pub const CHUNK_RULES: usize = CHUNK_WORDS * 64;
pub const CHUNKS: usize = MAX_RULES / CHUNK_RULES;

/// A row for more than 64 rules. Rows that have equal chunks share one copy of them.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct WideRow {
    /// A bit for each chunk that is not all zeros.
    pub summary: u64,
    /// The offset of each [`Chunk`]. The array may be cut off after the policy's last chunk.
    pub chunks: [u32; CHUNKS],
}

/// An address's row: a [`WideRow`] that many addresses share, with one chunk replaced by its own.
/// Most prefixes are in only one rule, so this keeps a large policy's tables in the CPU's cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct AddressRow {
    /// As [`WideRow::summary`]. With up to 64 rules, this word is the whole row.
    pub summary: u64,
    /// The offset of a [`WideRow`].
    pub shared: u32,
    pub own: OwnChunk,
}

/// The chunk that an [`AddressRow`] replaces: its number and its offset, packed into one word.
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

/// What to do with a packet. Each rule has one, and so do an interface's defaults.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Action {
    /// The rule's position in the policy. Of all matching rules, the lowest wins.
    pub priority: u16,
    /// The rule's counter and limiter slot.
    pub slot: u16,
    /// An [`ActionKind`].
    pub kind: u8,
    /// Not zero if the action needs the inspection stage. A rule then has [`Extras::checks`]. The
    /// flags `DROPS_STRANGERS` and `TRICKLES` let most of a flood skip that stage.
    pub is_inspected: u8,
    pub limit_count: u8,
    pub has_mark: u8,
    /// The offset of a [`Target`]. For `Program`, the program's slot or [`Target::NOWHERE`].
    pub target: u32,
    /// The offset of the [`Extras`]. The rule's [`Limit`]s follow the `Extras` directly.
    pub extras: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Extras {
    pub mark: u32,
    /// The offset of the [`Checks`](crate::inspection::Checks).
    pub checks: u32,
    /// The XOR of each [`Limit::identity`]. Zero if a limit bans or challenges, since it must
    /// then see every packet.
    pub limits_identity: u64,
}

/// Calls a macro with every kind of action.
#[macro_export]
macro_rules! action_kinds {
    ($apply:ident) => {
        $apply! { Pass Drop Tx Route Xsk Cpu Forward Program Reject Continue Challenge }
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
    pub const INSPECTED: u8 = 1;
    /// The rule does nothing but drop, and all its checks hold for a stranger.
    pub const DROPS_STRANGERS: u8 = 2;
    pub const TRICKLES: u8 = 4;
    /// With `DROPS_STRANGERS`: the payload also has to pass the rule's `StartTest`.
    pub const TESTS_START: u8 = 8;

    #[inline(always)]
    pub const fn is(&self, kind: ActionKind) -> bool {
        self.kind == kind as u8
    }
}

/// Where a redirect goes: a pool of CPUs, or the devices of a `forward:` target.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Target {
    /// How a bucket is chosen: one of the constants below.
    pub balance: u16,
    /// Depending on `balance`, an index into the map `TURNS`, `STEERING` or `BROADCASTS`.
    pub state: u16,
    pub bucket_count: u32,
    /// The offset of the buckets. Each is a `u16` with a CPU number or a device slot.
    pub buckets: u32,
    /// The offset of a bitmap of the UDP ports that carry tunnels, or zero to hash outer headers.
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
    /// There is only one bucket.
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
    /// A hash that identifies the limit. It survives a reload that does not change the limit.
    pub identity: u64,
    pub packet_cost: u64,
    /// Scaled up by [`Limit::BYTE_COST_SHIFT`] bits.
    pub byte_cost: u64,
    /// The bucket's size, as the time that it takes to fill from empty.
    pub burst: u64,
    /// One of the `PER_*` constants.
    pub per: u64,
    /// Prefix masks. Addresses that are equal under the mask share a bucket.
    pub mask4: u64,
    pub mask6: [u64; 2],
}

impl Limit {
    pub const BYTE_COST_SHIFT: u32 = 12;
    pub const PER_RULE: u64 = 0;
    pub const PER_SOURCE: u64 = 1;
    pub const PER_DESTINATION: u64 = 2;

    /// What a frame of this length takes from the bucket.
    #[inline(always)]
    pub const fn cost(&self, bytes: u64) -> u64 {
        self.packet_cost + (bytes.wrapping_mul(self.byte_cost) >> Self::BYTE_COST_SHIFT)
    }
}

/// A value in the sets' trie: which sets an address is in, and whether it is banned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership(pub u32);

impl Membership {
    /// A class is the number of one combination of sets. Class 0 means no set.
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
