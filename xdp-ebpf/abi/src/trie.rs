//! A multibit trie in a flat array, which maps an address to a number.
//!
//! The array has 32-byte cells of 32-bit [`Entry`]s. An entry holds a result or points to a node,
//! so one aligned store publishes any change. Dense nodes are wider, a few prefixes share one cell,
//! and a single prefix fits into the entry itself. Most lookups thus read one or two cache lines.

use bytemuck::{Pod, Zeroable};

pub const CELL_WORDS: u32 = 8;
pub type Cell = [u32; CELL_WORDS as usize];
pub const MAX_CELLS: u32 = 1 << 26;

/// Every step but the last consumes at least this many bits, which bounds a lookup's loop.
pub const MIN_STRIDE: u32 = 4;
pub const MAX_STRIDE: u32 = MIN_STRIDE + 15;
pub const MIN_ROOT_BITS: u32 = 8;
pub const MAX_ROOT_BITS: u32 = 24;

/// The first node, with `1 << bits` entries. If `bits` is zero, every lookup returns zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Root {
    pub first_word: u32,
    pub bits: u32,
}

/// Path compression: the bits that all prefixes in a subtree share. It takes one cell.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Path {
    /// A key goes on to `inside` if its next `length` bits equal the top bits of these two words.
    pub high: u64,
    pub low: u64,
    pub inside: Entry,
    /// The result for any other key.
    pub outside: u32,
    pub length: u64,
}

impl Path {
    pub const INSIDE_WORD: u32 = (core::mem::offset_of!(Self, inside) / 4) as u32;
}

/// One of up to eight IPv4 prefixes in a cell. They are sorted and disjoint, except that the first
/// may have length zero, as the default for the gaps. The last is repeated to fill the cell.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ListEntry(pub u32);

impl ListEntry {
    const VALUE_BITS: u32 = 11;

    /// The prefix is in the top of `bits`. Returns `None` if the prefix or the value does not fit.
    pub const fn new(bits: u64, length: u32, value: u32) -> Option<Self> {
        if length > 16 || value >> Self::VALUE_BITS != 0 {
            return None;
        }
        Some(Self(((bits >> 48) as u32) << 16 | (16 - length) << Self::VALUE_BITS | value))
    }

    /// A binary search without branches, since a mispredicted one would wait for the cache miss.
    #[inline(always)]
    fn search<C: Cells>(_: &C, word: impl Fn(u64) -> u32, key: u64) -> u32 {
        let probe = C::hide(key >> 32 | 0xFFFF);
        let is_before = |at: u64| (u64::from(word(at)).wrapping_sub(probe)) >> 63;
        let at = is_before(4) * 4;
        let at = at + is_before(at + 2) * 2;
        let (nearest, first) = (word(at + is_before(at + 1)), word(0));
        let spare_bits = nearest >> Self::VALUE_BITS & 31;
        let distance = (probe ^ u64::from(nearest)) >> 16 >> spare_bits;
        let is_inside = (C::hide(distance.wrapping_sub(1)) >> 32) as u32;
        let gaps = first & (C::hide(u64::from(first) << 48) as i64 >> 63) as u32;
        (gaps ^ (gaps ^ nearest) & is_inside) & ((1 << Self::VALUE_BITS) - 1)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Entry(pub u32);

pub enum Node {
    Leaf(u32),
    /// One short prefix and its value, stored in the entry. Any other key gives zero.
    Lone,
    Branch {
        first_word: u32,
        stride: u32,
    },
    Path {
        cell: u32,
    },
    /// A cell of [`ListEntry`]s.
    List {
        cell: u32,
    },
}

const LEAF: u32 = 0;
const LONE: u32 = 1;
const BRANCH: u32 = 2;
/// The tags `PATH` and `LIST` take three bits, and the others two.
const PATH: u32 = 3;
const LIST: u32 = 7;
const LONE_VALUE_BITS: u32 = 13;
const LONE_LENGTH: u32 = 16;

impl Entry {
    pub const fn leaf(value: u32) -> Self {
        Self(value << 2 | LEAF)
    }

    /// The prefix is in the top of `bits`. Returns `None` if the prefix or the value does not fit.
    pub const fn lone(bits: u64, length: u32, value: u32) -> Option<Self> {
        if length > LONE_LENGTH || value >> LONE_VALUE_BITS != 0 {
            return None;
        }
        // A set bit marks the end of the prefix, which saves storing its length.
        let code = (bits >> (63 - LONE_LENGTH)) as u32 | 1 << (LONE_LENGTH - length);
        Some(Self((code << LONE_VALUE_BITS | value) << 2 | LONE))
    }

    pub const fn branch(cell: u32, stride: u32) -> Self {
        Self(cell << 6 | (stride - MIN_STRIDE) << 2 | BRANCH)
    }

    pub const fn path(cell: u32) -> Self {
        Self(cell << 3 | PATH)
    }

    pub const fn list(cell: u32) -> Self {
        Self(cell << 3 | LIST)
    }

    #[inline(always)]
    pub const fn node(self) -> Node {
        match self.0 & 3 {
            LEAF => Node::Leaf(self.0 >> 2),
            LONE => Node::Lone,
            BRANCH => Node::Branch {
                first_word: (self.0 >> 6) * CELL_WORDS,
                stride: (self.0 >> 2 & 15) + MIN_STRIDE,
            },
            _ if self.0 & 7 == LIST => Node::List { cell: self.0 >> 3 },
            _ => Node::Path { cell: self.0 >> 3 },
        }
    }

    #[inline(always)]
    const fn lone_value(self, key: u64) -> u32 {
        let code = (self.0 >> (2 + LONE_VALUE_BITS)) as u64;
        let marker = code & code.wrapping_neg();
        let inside = ((key >> (63 - LONE_LENGTH)) ^ code).wrapping_sub(marker << 1) as i64 >> 63;
        (self.0 >> 2) & ((1 << LONE_VALUE_BITS) - 1) & inside as u32
    }
}

/// The memory that holds a trie's cells.
pub trait Cells {
    fn entry(&self, word: u32) -> Entry;
    fn path(&self, cell: u32) -> Option<Path>;
    /// Returns a function that reads the cell's words by index.
    fn words(&self, cell: u32) -> Option<impl Fn(u64) -> u32>;

    /// Keeps the compiler from turning arithmetic on a value back into branches.
    fn hide(value: u64) -> u64 {
        value
    }
}

/// Looks up a key of `WIDTH` bits, which starts at the top of `high`.
#[inline(always)]
pub fn lookup<const WIDTH: u32>(cells: &impl Cells, root: Root, high: u64, low: u64) -> u32 {
    if root.bits == 0 {
        return 0;
    }
    let mut key = Key::<WIDTH> { high, low };
    let mut entry = cells.entry(root.first_word + key.take(root.bits) as u32);
    // A 32-bit counter would spill to half a stack slot, and Linux 6.1 would prune fewer paths.
    for _ in 0..u64::from((WIDTH - MIN_ROOT_BITS) / MIN_STRIDE + 1) {
        entry = match entry.node() {
            Node::Leaf(value) => return value,
            Node::Lone => return entry.lone_value(key.high),
            Node::Branch { first_word, stride } => {
                cells.entry(first_word + key.take(stride) as u32)
            }
            Node::List { cell } if WIDTH == 32 => {
                return cells
                    .words(cell)
                    .map_or(0, |word| ListEntry::search(cells, word, key.high));
            }
            Node::Path { cell } | Node::List { cell } => {
                let Some(path) = cells.path(cell) else { break };
                if !key.follow(&path) {
                    return path.outside;
                }
                path.inside
            }
        };
    }
    0
}

/// The bits of a key that the walk has not consumed yet.
struct Key<const WIDTH: u32> {
    high: u64,
    low: u64,
}

impl<const WIDTH: u32> Key<WIDTH> {
    /// Consumes 1 to 64 bits.
    #[inline(always)]
    fn take(&mut self, count: u32) -> u64 {
        let rest = 64u32.wrapping_sub(count);
        let taken = self.high.wrapping_shr(rest);
        if WIDTH > 64 {
            let less_one = count.wrapping_sub(1);
            self.high = self.high.wrapping_shl(less_one) << 1 | self.low.wrapping_shr(rest);
            self.low = self.low.wrapping_shl(less_one) << 1;
        } else {
            self.high = self.high.wrapping_shl(count);
        }
        taken
    }

    #[inline(always)]
    fn follow(&mut self, path: &Path) -> bool {
        let (mut expected, mut length) = (path.high, path.length as u32);
        if WIDTH > 64 && length > 64 {
            if self.high != expected {
                return false;
            }
            (self.high, self.low, expected, length) = (self.low, 0, path.low, length - 64);
        }
        self.take(length) == expected.wrapping_shr(64u32.wrapping_sub(length))
    }
}
