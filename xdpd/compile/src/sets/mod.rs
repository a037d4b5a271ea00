//! All sets in one trie per family, whose leaves stand for a combination of sets.

mod arena;
pub mod classes;

use itertools::Itertools;
use xdpd_abi::trie::{CELL_WORDS, Cells, Entry, MAX_CELLS, MIN_STRIDE, Node, Path, Root};
use xdpd_lists::{Family, Prefix};
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Set, Sets};

use crate::memory::{NoRoom, Words};
use crate::trie::{self, Item, bits_after};
use arena::Arena;
use classes::Classes;

/// Spare cells for edits, on top of a quarter of the trie's size when it is built.
const MIN_SPARE_CELLS: usize = 8192;
/// The budget of a quick edit, in entries and cells visited: a base amount, and an amount for each
/// edited prefix. That much work takes a few milliseconds.
const QUICK_WORK: (usize, usize) = (16_384, 256);

/// Whether an edit has a work budget. It needs one if other changes are waiting for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// The edit fails if it exceeds the budget, as when a prefix contains many entries.
    Quick,
    Patient,
}

pub struct SetTable<W> {
    pub arena: Arena<W>,
    pub roots: [Root; 2],
    pub classes: Classes,
    /// The sets that the trie currently represents.
    contents: Sets,
    entries_when_built: usize,
}

impl<W: Words> SetTable<W> {
    /// Builds the tries for `sets`. `allocate` returns memory for the given number of cells.
    pub fn build(sets: &Sets, allocate: impl FnOnce(u32) -> Result<W>) -> Result<Self> {
        let too_large = |NoRoom| error!(Exhausted, "the sets need over 2 GiB; remove some entries");
        let mut classes = Classes::new();
        classes.assign_bits(sets).map_err(too_large)?;
        let mut words = Vec::new();
        let mut roots = [Root::default(); 2];
        for (root, family) in roots.iter_mut().zip(Family::ALL) {
            let everything = Prefix::everything(family);
            let (value, mut items) = classes.flatten(sets, everything);
            if value != 0 {
                items.insert(0, Item { prefix: everything, value });
            }
            *root = trie::build(&mut words, &items).map_err(too_large)?;
        }
        let used = words.len() / CELL_WORDS as usize;
        let cells = (used + MIN_SPARE_CELLS + used / 4).min(MAX_CELLS as usize);
        Ok(Self {
            arena: Arena::new(allocate(cells as u32)?, &words),
            roots,
            classes,
            contents: sets.clone(),
            entries_when_built: total_entries(sets),
        })
    }

    pub fn contents(&self) -> &Sets {
        &self.contents
    }

    /// Whether to start building a replacement while this trie still takes edits: half of its spare
    /// cells are used, or the number of entries has changed too much for the size of its root.
    pub fn is_worn(&self) -> bool {
        let (now, then) = (total_entries(&self.contents), self.entries_when_built);
        self.arena.is_half_full() || now > then * 4 + 1024 || now * 4 + 65_536 < then
    }

    /// Returns the prefixes at which `sets` differs from the trie, or `None` if the trie must be
    /// rebuilt: a whole prefix list or a set's exclusions changed, or the differing prefixes are
    /// more than `max_edits`, or so many that a rebuild is quicker.
    pub fn edits_towards(&self, sets: &Sets, max_edits: usize) -> Option<Vec<Prefix>> {
        let (max_edits, empty) = (max_edits.min(4096 + total_entries(sets) / 32), Set::default());
        let mut edits = Vec::new();
        for name in sets.keys().merge(self.contents.keys()).dedup() {
            let (old, new) = (self.contents.get(name), sets.get(name));
            let (old, new) = (old.unwrap_or(&empty), new.unwrap_or(&empty));
            for (_, before, after) in old.paired_with(new) {
                if !after.has_same_list(before) || !old.excludes_like(new) {
                    return None;
                }
                let moved =
                    |&prefix: &Prefix| before.get(prefix).is_some() != after.get(prefix).is_some();
                let changed = after.edits_since(before).map(|(prefix, _)| prefix).filter(moved);
                edits.extend(changed.take(max_edits + 1));
            }
        }
        (edits.len() <= max_edits).then_some(edits)
    }

    /// Applies `edits` in place, or on error leaves the trie as it was. Lookups of other addresses
    /// are never affected. `prepare` gets the classes before any packet can see a new one.
    pub fn edit(
        &mut self,
        sets: &Sets,
        edits: &[Prefix],
        pace: Pace,
        mut prepare: impl FnMut(&Classes) -> Result<(), NoRoom>,
    ) -> Result<(), NoRoom> {
        self.classes.assign_bits(sets)?;
        let mut work_left = match pace {
            Pace::Quick => QUICK_WORK.0 + QUICK_WORK.1 * edits.len(),
            Pace::Patient => usize::MAX,
        };
        let rewrite = |&prefix| self.rewrite(sets, prefix, &mut work_left, &mut prepare);
        edits.iter().try_for_each(rewrite).inspect_err(|_| self.arena.undo())?;
        self.arena.commit();
        self.contents = sets.clone();
        Ok(())
    }

    /// Rebuilds the smallest part of the trie that holds `prefix`.
    fn rewrite(
        &mut self,
        sets: &Sets,
        prefix: Prefix,
        work_left: &mut usize,
        prepare: &mut impl FnMut(&Classes) -> Result<(), NoRoom>,
    ) -> Result<(), NoRoom> {
        let (first_word, depth, stride) = self.locate(sets, prefix);
        let region = prefix.widened(depth as u8);
        let holders = sets.values().flat_map(Set::holders);
        let entries: usize = holders.map(|(_, held)| held.count_inside(region, *work_left)).sum();
        *work_left =
            work_left.checked_sub(entries + (1 << stride) / CELL_WORDS as usize).ok_or(NoRoom)?;
        let (inherited, items) = self.classes.flatten(sets, region);
        prepare(&self.classes)?;
        let entries = trie::entries(&mut self.arena, &items, depth, stride, inherited)?;
        for (word, entry) in (first_word..).zip(entries) {
            self.arena.publish(word, Entry(entry));
        }
        Ok(())
    }

    /// Finds the entries to rebuild for `prefix`, as `(first_word, depth, stride)`. The
    /// `1 << stride` entries from `first_word` cover `prefix` shortened to `depth` bits.
    fn locate(&self, sets: &Sets, prefix: Prefix) -> (u32, u32, u32) {
        let length = u32::from(prefix.length());
        let Root { mut first_word, bits: mut stride } = self.roots[prefix.family() as usize];
        let mut depth = 0;
        loop {
            let word = first_word + bits_after(prefix, depth, stride) as u32;
            depth += stride;
            if length <= depth {
                return (word, length, depth - length);
            }
            let region = prefix.widened(depth as u8);
            // A node with at most one entry below it is replaced, so that removals free its cells.
            let has_several_entries = || {
                let inner = sets.values().flat_map(|set| set.inside(region));
                inner.filter(|entry| entry.prefix != region).nth(1).is_some()
            };
            (first_word, stride) = match self.arena.entry(word).node() {
                Node::Branch { first_word, stride } if has_several_entries() => {
                    (first_word, stride)
                }
                Node::Path { cell } => match self.arena.path(cell) {
                    Some(path) if leads_to(&path, prefix, depth) && has_several_entries() => {
                        depth += path.length as u32;
                        (cell * CELL_WORDS + Path::INSIDE_WORD, 0)
                    }
                    _ => return (word, depth, 0),
                },
                _ => return (word, depth, 0),
            };
        }
    }
}

/// Whether `prefix` is inside `path`. False for a path under [`MIN_STRIDE`] bits, which must end in
/// a leaf to bound the steps of a lookup.
fn leads_to(path: &Path, prefix: Prefix, depth: u32) -> bool {
    let pattern = u128::from(path.high) << 64 | u128::from(path.low);
    let length = path.length as u32;
    length >= MIN_STRIDE
        && depth + length <= prefix.length().into()
        && (prefix.bits() << depth ^ pattern).leading_zeros() >= length
}

fn total_entries(sets: &Sets) -> usize {
    sets.values().map(Set::len).sum()
}
