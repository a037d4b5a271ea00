//! Builds the tries of [`xdpd_abi::trie`].

use itertools::Itertools;
use xdpd_abi::trie::{
    CELL_WORDS, Cell, Entry, ListEntry, MAX_CELLS, MAX_ROOT_BITS, MAX_STRIDE, MIN_ROOT_BITS,
    MIN_STRIDE, Path, Root,
};
use xdpd_lists::{Family, Prefix};

use crate::memory::NoRoom;

/// A node may have this many entries for each one in use. A higher value is faster, and larger.
const SPARSENESS: usize = 6;
/// (prefixes, bits): with this many prefixes, the root gets at least this many bits, so that the
/// rest of an IPv4 address fits into one entry. Nested prefixes never fit, and do not count.
const WIDE_ROOT: (usize, u32) = (512, 16);
/// (bits, prefixes): an IPv4 root grows past `bits` only while its entries average more than
/// `prefixes`. Up to that many fit into a list cell. Lists take a third of the memory and so stay
/// cached.
const LARGE_ROOT: (u32, usize) = (18, 5);

/// A prefix and the value that its addresses map to. Items are sorted, and the longest match wins.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub prefix: Prefix,
    pub value: u32,
}

/// Memory in which new nodes are stored.
pub trait CellStore {
    /// Stores whole cells, and returns the number of the first.
    fn store(&mut self, words: &[u32]) -> Result<u32, NoRoom>;
}

impl CellStore for Vec<u32> {
    fn store(&mut self, words: &[u32]) -> Result<u32, NoRoom> {
        self.resize(self.len().next_multiple_of(CELL_WORDS as usize), 0);
        let cell = (self.len() / CELL_WORDS as usize) as u32;
        self.extend_from_slice(words);
        if self.len() / CELL_WORDS as usize > MAX_CELLS as usize { Err(NoRoom) } else { Ok(cell) }
    }
}

/// Builds a whole trie from the items of one family.
pub fn build(cells: &mut impl CellStore, items: &[Item]) -> Result<Root, NoRoom> {
    let outermost = items.iter().dedup_by(|wider, item| wider.prefix.contains(item.prefix));
    let is_many = outermost.take(WIDE_ROOT.0).count() == WIDE_ROOT.0;
    let min_bits = if is_many { WIDE_ROOT.1 } else { MIN_ROOT_BITS };
    let max_bits = match items.first().map(|item| item.prefix.family()) {
        Some(Family::V4) => (items.len() / LARGE_ROOT.1).next_power_of_two().ilog2(),
        _ => MAX_ROOT_BITS,
    };
    let bits = stride(items, 0, min_bits, max_bits.clamp(LARGE_ROOT.0, MAX_ROOT_BITS));
    let entries = entries(cells, items, 0, bits, 0)?;
    Ok(Root { first_word: cells.store(&entries)? * CELL_WORDS, bits })
}

/// The `count` bits of a prefix that follow the first `depth`.
pub fn bits_after(prefix: Prefix, depth: u32, count: u32) -> usize {
    prefix.bits().checked_shl(depth).and_then(|bits| bits.checked_shr(128 - count)).unwrap_or(0)
        as usize
}

/// Builds the `1 << stride` entries for a region whose first `depth` bits all the items share.
/// `inherited` is the value where no item applies.
pub fn entries(
    cells: &mut impl CellStore,
    mut items: &[Item],
    depth: u32,
    stride: u32,
    inherited: u32,
) -> Result<Vec<u32>, NoRoom> {
    let mut entries = vec![Entry::leaf(inherited).0; 1 << stride];
    let next_depth = depth + stride;
    while let Some(item) = items.first() {
        let slot = bits_after(item.prefix, depth, stride);
        if let Some(spare_bits) = next_depth.checked_sub(item.prefix.length().into()) {
            entries[slot..][..1 << spare_bits].fill(Entry::leaf(item.value).0);
            items = &items[1..];
            continue;
        }
        let together =
            items.iter().take_while(|next| bits_after(next.prefix, depth, stride) == slot);
        let (group, rest) = items.split_at(together.count());
        // Prefixes that cover this slot sort first, so the slot already holds their value.
        let covering = entries[slot] / Entry::leaf(1).0;
        entries[slot] = subtree(cells, group, next_depth, covering)?.0;
        items = rest;
    }
    Ok(entries)
}

fn subtree(
    cells: &mut impl CellStore,
    mut items: &[Item],
    depth: u32,
    mut inherited: u32,
) -> Result<Entry, NoRoom> {
    if let [whole, rest @ ..] = items
        && u32::from(whole.prefix.length()) == depth
    {
        (inherited, items) = (whole.value, rest);
    }
    let (Some(first), Some(last)) = (items.first(), items.last()) else {
        return Ok(Entry::leaf(inherited));
    };
    let shared = shared_bits(first, last).min(first.prefix.length().into()) - depth;
    let pattern = first.prefix.widened((depth + shared) as u8).bits() << depth;
    if items.len() == 1
        && inherited == 0
        && let Some(lone) = Entry::lone((pattern >> 64) as u64, shared, first.value)
    {
        return Ok(lone);
    }
    if let Some(list) = list(items, depth, inherited) {
        return cells.store(&list).map(Entry::list);
    }
    if items.len() == 1 || shared >= MIN_STRIDE {
        let path = Path {
            high: (pattern >> 64) as u64,
            low: pattern as u64,
            inside: subtree(cells, items, depth + shared, inherited)?,
            outside: inherited,
            length: shared.into(),
        };
        return cells.store(bytemuck::cast_slice(&[path])).map(Entry::path);
    }
    let stride = stride(items, depth, MIN_STRIDE, MAX_STRIDE);
    let entries = entries(cells, items, depth, stride, inherited)?;
    Ok(Entry::branch(cells.store(&entries)?, stride))
}

/// Packs the items into one list cell, if they fit.
fn list(items: &[Item], depth: u32, inherited: u32) -> Option<Cell> {
    let mut cell = Cell::default();
    let has_gaps = usize::from(inherited != 0);
    let fits = items.len() + has_gaps <= cell.len()
        && items[0].prefix.family() == Family::V4
        && items.is_sorted_by(|one, next| !one.prefix.contains(next.prefix));
    fits.then_some(())?;
    for (index, word) in cell.iter_mut().enumerate() {
        let item = index.checked_sub(has_gaps).map(|index| items[index.min(items.len() - 1)]);
        let listed = item.map_or(ListEntry::new(0, 0, inherited), |Item { prefix, value }| {
            let bits = (prefix.bits() << depth >> 64) as u64;
            ListEntry::new(bits, u32::from(prefix.length()) - depth, value)
        });
        *word = listed?.0;
    }
    Some(cell)
}

fn shared_bits(one: &Item, other: &Item) -> u32 {
    (one.prefix.bits() ^ other.prefix.bits()).leading_zeros()
}

/// Returns the widest stride at which at least one entry in [`SPARSENESS`] is used.
fn stride(items: &[Item], depth: u32, min_bits: u32, max_bits: u32) -> u32 {
    let mut splits_at_bit = [0usize; MAX_ROOT_BITS as usize];
    for pair in items.windows(2) {
        let bit = shared_bits(&pair[0], &pair[1]) - depth;
        if let Some(count) = splits_at_bit.get_mut(bit as usize) {
            *count += 1;
        }
    }
    let (mut best, mut occupied) = (min_bits, 1);
    for (stride, &splits) in (1..=max_bits).zip(&splits_at_bit) {
        occupied += splits;
        if splits > 0 && 1 << stride <= occupied * SPARSENESS {
            best = best.max(stride);
        }
    }
    best
}

/// Splits sorted items into IPv4 and IPv6.
pub fn by_family(items: &[Item]) -> [&[Item]; 2] {
    items.split_at(items.partition_point(|item| item.prefix.family() == Family::V4)).into()
}
