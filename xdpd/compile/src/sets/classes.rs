//! Gives a number, the *class*, to each combination of sets that some address is in.

use std::collections::BTreeMap;

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::tables::Membership;
use xdpd_lists::Prefix;
use xdpd_policy::criteria::{container, inside};
use xdpd_policy::{MAX_SETS, Name, Sets};

use crate::memory::NoRoom;
use crate::trie::Item;

/// Maps each set to a bit, and each combination of those bits to a class.
#[derive(Clone)]
pub struct Classes {
    pub bits: BTreeMap<Name, u32>,
    /// Each class's sets, as a mask of their bits.
    pub masks: Vec<u64>,
    by_mask: HashMap<u64, u32>,
    /// For each set with `exclude_sets`: its own bit, and the bits of the sets that it excludes.
    exclusions: Vec<(u64, u64)>,
}

impl Classes {
    pub(crate) fn new() -> Self {
        let (bits, by_mask) = ([(Name::block(), 0)].into(), HashMap::from_iter([(0, 0)]));
        Self { bits, masks: vec![0], by_mask, exclusions: Vec::new() }
    }

    pub(crate) fn assign_bits(&mut self, sets: &Sets) -> Result<(), NoRoom> {
        for name in sets.keys() {
            if !self.bits.contains_key(name) {
                if self.bits.len() == MAX_SETS {
                    return Err(NoRoom);
                }
                self.bits.insert(name.clone(), self.bits.len() as u32);
            }
        }
        let excluding = sets.iter().filter(|(_, set)| !set.exclude_sets().is_empty());
        let mask = |names: &[Name]| {
            names.iter().filter_map(|name| self.bits.get(name)).fold(0, |mask, bit| mask | 1 << bit)
        };
        self.exclusions =
            excluding.map(|(name, set)| (1 << self.bits[name], mask(set.exclude_sets()))).collect();
        Ok(())
    }

    pub(crate) fn mask_of(&self, sets: &[Name]) -> u64 {
        sets.iter().fold(0, |mask, name| mask | 1 << self.bits[name])
    }

    fn leaf(&mut self, bits: SetBits) -> u32 {
        let members = bits.listed & !bits.excluded;
        let excluded = self.exclusions.iter().filter(|(_, others)| members & others != 0);
        let mask = excluded.fold(members, |mask, (bit, _)| mask & !bit);
        let class = *self.by_mask.entry(mask).or_insert_with(|| {
            self.masks.push(mask);
            self.masks.len() as u32 - 1
        });
        Membership::new(class, mask & 1 != 0).0
    }

    /// Merges all sets within `region`. Returns the leaf value that `region` inherits from wider
    /// prefixes, and an item for each inner prefix whose value differs from its parent's.
    pub(crate) fn flatten(&mut self, sets: &Sets, region: Prefix) -> (u32, Vec<Item>) {
        let mut around = SetBits::default();
        let mut sources: Vec<Box<dyn Iterator<Item = (Prefix, SetBits)>>> = Vec::new();
        for (name, set) in sets {
            let bit = 1 << self.bits[name];
            let (listed, excluded) =
                (SetBits { listed: bit, excluded: 0 }, SetBits { listed: 0, excluded: bit });
            around.listed |= set.container(region).map_or(0, |_| bit);
            around.excluded |= container(set.exclude(), region).map_or(0, |_| bit);
            for (_, entries) in set.holders().filter(|(_, held)| !held.is_empty()) {
                sources.push(Box::new(entries.inside(region).map(move |entry| (entry.0, listed))));
            }
            let exclusions = inside(set.exclude(), region);
            sources.push(Box::new(exclusions.iter().map(move |&prefix| (prefix, excluded))));
        }
        let merged = sources
            .into_iter()
            .kmerge_by(|one, other| one.0 < other.0)
            .coalesce(|a, b| if a.0 == b.0 { Ok((a.0, a.1.with(b.1))) } else { Err((a, b)) });

        let outer = (around, self.leaf(around));
        let mut open: Vec<(Prefix, (SetBits, u32))> = Vec::new();
        let mut items = Vec::new();
        for (prefix, bits) in merged {
            while open.pop_if(|(wider, _)| !wider.contains(prefix)).is_some() {}
            let (inherited, inherited_leaf) = open.last().map_or(outer, |(_, state)| *state);
            let bits = bits.with(inherited);
            let value = self.leaf(bits);
            open.push((prefix, (bits, value)));
            if value != inherited_leaf {
                items.push(Item { prefix, value });
            }
        }
        (outer.1, items)
    }
}

/// The sets that list an address, and those that exclude it.
#[derive(Clone, Copy, Default)]
struct SetBits {
    listed: u64,
    excluded: u64,
}

impl SetBits {
    fn with(self, other: Self) -> Self {
        Self { listed: self.listed | other.listed, excluded: self.excluded | other.excluded }
    }
}
