//! A set of addresses: the file's entries and those of each runtime holder, less what is excluded.

use std::collections::BTreeMap;
use std::sync::Arc;

use derive_more::Display;
use itertools::Itertools;
use xdpd_lists::{Family, Prefix};

use crate::values::prefixes::{container, inside};
use crate::{Entries, Holder, Name, SetConfig, Time, Widths};

pub const MAX_SETS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display(rename_all = "lowercase")]
pub enum Layer {
    File,
    Runtime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry<'a> {
    pub prefix: Prefix,
    pub layer: Layer,
    pub holder: &'a Holder,
    pub expires_at: Option<Time>,
}

impl<'a> Entry<'a> {
    fn new(holder: &'a Holder, (prefix, expires_at): (Prefix, Option<Time>)) -> Self {
        let layer = if holder == Holder::file() { Layer::File } else { Layer::Runtime };
        Self { prefix, layer, holder, expires_at }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Set {
    /// Present if the file defines the set.
    pub config: Option<Arc<SetConfig>>,
    pub file: Entries,
    /// A holder stays here even without entries. This keeps an empty runtime set alive.
    pub runtime: BTreeMap<Holder, Entries>,
}

/// The sets by name. The set `block` always exists.
pub type Sets = BTreeMap<Name, Set>;

impl Set {
    /// The number of entries. A prefix with several holders counts once for each.
    pub fn len(&self) -> usize {
        self.holders().map(|(_, entries)| entries.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn in_runtime(&self) -> bool {
        !self.runtime.is_empty()
    }

    /// Removes the holders that are empty or that `lifted` selects. CrowdSec and the fleet stay
    /// unless empty. A feed stays even if empty, to show that it was fetched.
    pub fn clear_runtime(&mut self, lifted: impl Fn(&Holder) -> bool) {
        self.runtime.retain(|holder, entries| {
            holder.is_a_feed() || !entries.is_empty() && (holder.is_a_source() || !lifted(holder))
        });
    }

    pub fn bans_by_limits(&self) -> usize {
        self.runtime.iter().filter(|(holder, _)| holder.is_a_limit()).map(|held| held.1.len()).sum()
    }

    pub fn held_by(&self, holder: &Holder) -> &Entries {
        self.runtime.get(holder).unwrap_or(Entries::none())
    }

    pub fn held_by_mut(&mut self, holder: &Holder) -> &mut Entries {
        self.runtime.entry(holder.clone()).or_default()
    }

    pub fn entries_of(&self, holder: &Holder) -> &Entries {
        if holder == Holder::file() { &self.file } else { self.held_by(holder) }
    }

    pub fn exclude(&self) -> &[Prefix] {
        self.config.as_ref().map_or(&[], |config| &config.exclude)
    }

    pub fn exclude_sets(&self) -> &[Name] {
        self.config.as_ref().map_or(&[], |config| &config.exclude_sets)
    }

    pub fn widths(&self) -> Widths {
        self.config.as_ref().map(|config| config.widths).unwrap_or_default()
    }

    /// Returns the excluded prefix, or the entry of an excluded set, that contains all of `inner`.
    pub fn exclusion(&self, inner: Prefix, all: &Sets) -> Option<Prefix> {
        let has_it_whole = |other: &&Self| {
            container(other.exclude(), inner).is_none() && inside(other.exclude(), inner).is_empty()
        };
        let others = self.exclude_sets().iter().filter_map(|name| all.get(name));
        container(self.exclude(), inner).or_else(|| {
            others.filter(has_it_whole).find_map(|other| Some(other.container(inner)?.prefix))
        })
    }

    /// Returns each holder with its entries, the file first.
    pub fn holders(&self) -> impl Iterator<Item = (&Holder, &Entries)> {
        [(Holder::file(), &self.file)].into_iter().chain(&self.runtime)
    }

    /// Returns each holder with its entries in `self` and its entries in `later`.
    pub fn paired_with<'a>(
        &'a self,
        later: &'a Self,
    ) -> impl Iterator<Item = (&'a Holder, &'a Entries, &'a Entries)> {
        let holders = self.runtime.keys().merge(later.runtime.keys()).dedup();
        let runtime = holders.map(|holder| (holder, self.held_by(holder), later.held_by(holder)));
        [(Holder::file(), &self.file, &later.file)].into_iter().chain(runtime)
    }

    /// Repeats on this set the single edits that led from `from` to `to`.
    pub fn replay(&mut self, from: &Self, to: &Self) {
        for (holder, entries) in &to.runtime {
            let own = self.held_by_mut(holder);
            for (prefix, _) in entries.edits_since(from.held_by(holder)) {
                own.put(prefix, entries.hold(prefix));
            }
        }
    }

    /// The longest-prefix entry that contains all of `inner`. Ignores the set's exclusions.
    pub fn container(&self, inner: Prefix) -> Option<Entry<'_>> {
        let found = self
            .holders()
            .filter_map(|(holder, entries)| Some(Entry::new(holder, entries.container(inner)?)));
        found.max_by_key(|entry| entry.prefix.length())
    }

    /// Returns an entry that overlaps `prefix`, unless the set's exclusions cover that overlap.
    pub fn overlap(&self, prefix: Prefix, all: &Sets) -> Option<Entry<'_>> {
        let is_member = |part: Prefix| self.exclusion(part, all).is_none();
        let wider = self.container(prefix).filter(|_| is_member(prefix));
        wider.or_else(|| self.inside(prefix).find(|entry| is_member(entry.prefix)))
    }

    /// The entries that are `region` or lie inside it, sorted.
    pub fn inside(&self, region: Prefix) -> impl Iterator<Item = Entry<'_>> {
        let held = self.holders().filter(|(_, entries)| !entries.is_empty());
        let inside = held.map(move |(holder, entries)| {
            entries.inside(region).map(|entry| Entry::new(holder, entry))
        });
        inside.kmerge()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        Family::ALL.into_iter().flat_map(|family| self.inside(Prefix::everything(family)))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.paired_with(other).all(|(_, one, other)| one.is_same(other))
            && self.excludes_like(other)
    }

    pub fn has_sources_like(&self, other: &Self) -> bool {
        let sources = |set: &Self| {
            let config = set.config.as_deref();
            config.map(|config| (config.feeds.clone(), config.crowdsec.clone())).unwrap_or_default()
        };
        sources(self) == sources(other)
    }

    pub fn excludes_like(&self, other: &Self) -> bool {
        (self.exclude(), self.exclude_sets()) == (other.exclude(), other.exclude_sets())
    }
}
