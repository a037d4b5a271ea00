//! All sets in one trie per family, whose leaves stand for a combination of sets.

use std::collections::BTreeMap;

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::tables::Membership;
use xdpd_abi::trie::{CELL_WORDS, Cells, Entry, MAX_CELLS, MIN_STRIDE, Node, Path, Root};
use xdpd_lists::{Family, Prefix};

use super::arena::Arena;
use super::trie::{self, Item, bits_after};
use super::{NoRoom, Words};
use crate::error::{Result, error};
use crate::policy::criteria::inside;
use crate::policy::{MAX_SETS, Name, Set, Sets};

/// Room for edits, besides a share of what the trie takes when it is built.
const LEAST_SPARE_CELLS: usize = 8192;

/// Which bit stands for which set, and which class for which combination of bits.
pub struct Classes {
    pub bits: BTreeMap<Name, u32>,
    /// By class.
    pub masks: Vec<u64>,
    by_mask: HashMap<u64, u32>,
}

impl Classes {
    fn new() -> Self {
        let bits = [(Name::block(), 0)].into();
        Self { bits, masks: vec![0], by_mask: [(0, 0)].into_iter().collect() }
    }

    fn assign_bits(&mut self, sets: &Sets) -> Result<(), NoRoom> {
        for name in sets.keys() {
            if !self.bits.contains_key(name) {
                if self.bits.len() == MAX_SETS {
                    return Err(NoRoom);
                }
                self.bits.insert(name.clone(), self.bits.len() as u32);
            }
        }
        Ok(())
    }

    fn leaf(&mut self, marks: Marks) -> u32 {
        let mask = marks.listed & !marks.excluded;
        let class = *self.by_mask.entry(mask).or_insert_with(|| {
            self.masks.push(mask);
            self.masks.len() as u32 - 1
        });
        Membership::new(class, mask & 1 != 0).0
    }

    /// The answer just around `region`, and the items that change it from there inwards.
    fn flatten(&mut self, sets: &Sets, region: Prefix) -> (u32, Vec<Item>) {
        let mut around = Marks::default();
        let mut sources: Vec<Box<dyn Iterator<Item = (Prefix, Marks)>>> = Vec::new();
        for (name, set) in sets {
            let bit = 1 << self.bits[name];
            let (listed, excluded) =
                (Marks { listed: bit, excluded: 0 }, Marks { listed: 0, excluded: bit });
            around.listed |= set.container(region).map_or(0, |_| bit);
            around.excluded |= set.exclusion(region).map_or(0, |_| bit);
            for (_, entries) in set.layers().into_iter().filter(|(_, it)| !it.is_empty()) {
                sources.push(Box::new(entries.inside(region).map(move |it| (it.0, listed))));
            }
            let exclusions = inside(set.exclude(), region);
            sources.push(Box::new(exclusions.iter().map(move |&prefix| (prefix, excluded))));
        }
        let merged = sources
            .into_iter()
            .kmerge_by(|one, other| one.0 < other.0)
            .coalesce(|a, b| if a.0 == b.0 { Ok((a.0, a.1.with(b.1))) } else { Err((a, b)) });

        let outer = (around, self.leaf(around));
        let mut open: Vec<(Prefix, (Marks, u32))> = Vec::new();
        let mut items = Vec::new();
        for (prefix, marks) in merged {
            while open.pop_if(|(wider, _)| !wider.contains(prefix)).is_some() {}
            let (inherited, inherited_leaf) = open.last().map_or(outer, |(_, state)| *state);
            let marks = marks.with(inherited);
            let value = self.leaf(marks);
            open.push((prefix, (marks, value)));
            if value != inherited_leaf {
                items.push(Item { prefix, value });
            }
        }
        (outer.1, items)
    }
}

/// The sets that list an address, and those that exclude it.
#[derive(Clone, Copy, Default)]
struct Marks {
    listed: u64,
    excluded: u64,
}

impl Marks {
    fn with(self, other: Self) -> Self {
        Self { listed: self.listed | other.listed, excluded: self.excluded | other.excluded }
    }
}

pub struct SetTable<W> {
    pub arena: Arena<W>,
    pub roots: [Root; 2],
    pub classes: Classes,
    /// What the trie answers for.
    contents: Sets,
    entries_when_built: usize,
}

impl<W: Words> SetTable<W> {
    /// `allocate` provides so many cells.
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
        let cells = (used + LEAST_SPARE_CELLS + used / 4).min(MAX_CELLS as usize);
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

    /// The prefixes at which `sets` differs from the trie. `None` if that takes a new trie: a whole
    /// list differs, so much that building is quicker, or the root no longer suits the size.
    pub fn edits_towards(&self, sets: &Sets) -> Option<Vec<Prefix>> {
        let (entries, empty) = (total_entries(sets), Set::default());
        let mut edits = Vec::new();
        for name in sets.keys().merge(self.contents.keys()).dedup() {
            let (old, new) = (self.contents.get(name), sets.get(name));
            let (old, new) = (old.unwrap_or(&empty), new.unwrap_or(&empty));
            for ((_, before), (_, after)) in old.layers().into_iter().zip(new.layers()) {
                if !after.has_same_list(before) || old.exclude() != new.exclude() {
                    return None;
                }
                let moved =
                    |&prefix: &Prefix| before.get(prefix).is_some() != after.get(prefix).is_some();
                edits.extend(after.edits_since(before).map(|(prefix, _)| prefix).filter(moved));
            }
        }
        let suits = entries <= self.entries_when_built * 4 + 1024;
        (edits.is_empty() || suits && edits.len() <= 4096 + entries / 32).then_some(edits)
    }

    /// Edits the trie in place, or leaves it as it was. No other address's answer ever changes.
    ///
    /// `prepare` sees each new class before any packet can. `wait_for_readers` returns once the
    /// packets that were in flight have gone.
    pub fn edit(
        &mut self,
        sets: &Sets,
        edits: &[Prefix],
        mut prepare: impl FnMut(&Classes) -> Result<(), NoRoom>,
        wait_for_readers: impl FnOnce() -> bool,
    ) -> Result<(), NoRoom> {
        self.classes.assign_bits(sets)?;
        let mut attempt = |table: &mut Self| {
            let done = edits.iter().try_for_each(|&at| table.rewrite(sets, at, &mut prepare));
            if done.is_ok() {
                table.arena.commit()
            } else {
                table.arena.undo()
            }
            done
        };
        if attempt(self).is_err() {
            if !self.arena.has_retired() || !wait_for_readers() {
                return Err(NoRoom);
            }
            self.arena.reclaim();
            attempt(self)?;
        }
        self.contents = sets.clone();
        Ok(())
    }

    /// Rebuilds the smallest part of the trie that holds `prefix`.
    fn rewrite(
        &mut self,
        sets: &Sets,
        prefix: Prefix,
        prepare: &mut impl FnMut(&Classes) -> Result<(), NoRoom>,
    ) -> Result<(), NoRoom> {
        let (first_word, depth, stride) = self.locate(sets, prefix);
        let (inherited, items) = self.classes.flatten(sets, prefix.widened(depth as u8));
        prepare(&self.classes)?;
        let entries = trie::entries(&mut self.arena, &items, depth, stride, inherited)?;
        for (word, entry) in (first_word..).zip(entries) {
            self.arena.publish(word, Entry(entry));
        }
        Ok(())
    }

    /// That part, as the first of `1 << stride` entries that together span `depth` bits of `prefix`.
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
            // A node with next to nothing left below it is replaced, so that churn frees its cells.
            let is_busy = || {
                let inner = sets.values().flat_map(|set| set.inside(region));
                inner.filter(|entry| entry.prefix != region).nth(1).is_some()
            };
            (first_word, stride) = match self.arena.entry(word).node() {
                Node::Branch { first_word, stride } if is_busy() => (first_word, stride),
                Node::Path { cell } => match self.arena.path(cell) {
                    Some(path) if leads_to(&path, prefix, depth) && is_busy() => {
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

/// A shorter path than this must end in a leaf, or the walk could take too many steps.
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
