//! The compiled rules: one block of bytes, in which records refer to each other by offset.
//!
//! Each field of a packet selects a *row*: the rules that this value satisfies, as bits. The rules
//! that match are the AND of the rows. Up to 64 rules, a row is one word. Beyond that it is a
//! [`WideRow`], whose summary lets the program skip the words that cannot match.

use bytemuck::{Pod, Zeroable};

pub const MAX_RULES: usize = 16_384;
pub const MAX_WORDS: usize = MAX_RULES / 64;
pub const MAX_LIMITS: usize = 4;
pub const MAX_POOLS: usize = 256;
/// The verifier allows variable offsets below twice this.
pub const MAX_BYTES: usize = 1 << 28;
/// Bytes after the last offset, so that the verifier sees that any record or table fits.
pub const TAIL_BYTES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Proto,
    Sport,
    Dport,
    Src,
    Dst,
    RxQueue,
    TcpFlags,
    IcmpType,
    Length,
    HopLimit,
    Fragment,
    Vlan,
    EtherType,
    SrcMac,
    DstMac,
}

pub const FIELDS: usize = Field::DstMac as usize + 1;

impl Field {
    pub const ALL: [Self; FIELDS] = {
        use Field::*;
        [
            Proto, Sport, Dport, Src, Dst, RxQueue, TcpFlags, IcmpType, Length, HopLimit, Fragment,
            Vlan, EtherType, SrcMac, DstMac,
        ]
    };
    /// From here on, one switch turns them all off.
    pub const FIRST_RARE: Self = Self::RxQueue;

    pub const fn is_address(self) -> bool {
        matches!(self, Self::Src | Self::Dst | Self::SrcMac | Self::DstMac)
    }
}

/// The key of an 8-bit field that the packet does not have. Its table has 257 entries, each a
/// row of one word or the `u32` offset of a wide one.
pub const NO_BYTE: u32 = 0x100;
/// The same for a 16-bit field. Its table is 257 offsets of pages of 256 such entries.
pub const NO_SHORT: u32 = 0x1_0000;

/// The start of the tables.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// Always zero, which the verifier does not know.
    pub zero: u64,
    /// Keys the flow and limiter hashes.
    pub secret: [u64; 3],
    /// The position of a lone bit, by [`bit_slot`].
    pub bit_positions: [u8; 64],
}

/// Gives each of the 64 one-bit words its own number below 64, by a de Bruijn sequence.
#[inline(always)]
pub const fn bit_slot(lone_bit: u64) -> usize {
    (lone_bit.wrapping_mul(0x03F7_9D71_B4CB_0A89) >> 58) as usize
}

pub const CHUNK_WORDS: usize = 32;
pub const CHUNKS: usize = MAX_WORDS / CHUNK_WORDS;

/// One cache line. Rows share the chunks in which they agree.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct WideRow {
    /// A bit for each word that is not zero.
    pub summary: [u64; MAX_WORDS / 64],
    /// The offset of each run of [`CHUNK_WORDS`] words.
    pub chunks: [u32; CHUNKS],
}

/// An address's row: a wide one that many addresses share, and more rules in one word. Most
/// prefixes are in one rule, so this keeps the tables of a large policy in the cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct AddressRow {
    /// Up to 64 rules, this is the whole row.
    pub bits: u64,
    /// Where `bits` belong, or [`AddressRow::NO_WORD`].
    pub word: u32,
    /// The offset of a [`WideRow`].
    pub shared: u32,
}

impl AddressRow {
    pub const NO_WORD: u32 = u32::MAX;
}

/// What to do with a packet: a rule's action, or one of an interface's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Action {
    /// The rule's place in the policy. The lowest match wins.
    pub priority: u16,
    /// The rule's counter and limiter slot.
    pub slot: u16,
    /// One of the constants below.
    pub kind: u16,
    pub limit_count: u8,
    pub has_mark: u8,
    /// The offset of a [`Target`].
    pub target: u32,
    /// The offset of the mark as a `u64`, which the [`Limit`]s follow.
    pub extras: u32,
}

impl Action {
    pub const PASS: u16 = 0;
    pub const DROP: u16 = 1;
    pub const TX: u16 = 2;
    pub const CPU: u16 = 3;
    pub const FORWARD: u16 = 4;
    pub const ROUTE: u16 = 5;
    pub const XSK: u16 = 6;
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
    /// A bucket value that no redirect map holds.
    pub const NOWHERE: u16 = u16::MAX;

    #[inline(always)]
    pub const fn is_hashed(&self) -> bool {
        self.balance >= Self::FLOW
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
    pub per_source: u64,
    /// The bits of a source that tell buckets apart.
    pub mask4: u64,
    pub mask6: [u64; 2],
}

impl Limit {
    pub const BYTE_COST_SHIFT: u32 = 12;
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
