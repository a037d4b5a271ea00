//! A set of addresses: the file's entries and those of each runtime holder, less what is excluded.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_lists::{Family, Prefix};

use crate::criteria::container;
use crate::entries::{Edit, Entries, List};
use crate::error::{Result, bail};
use crate::name::{Holder, Name};
use crate::time::Time;

pub const MAX_SETS: usize = 64;

/// What the config file says of a set, apart from its entries.
#[derive(Clone, Debug, Default)]
pub struct SetConfig {
    /// Absolute.
    pub files: Vec<PathBuf>,
    pub options: xdpd_lists::Options,
    /// The entries that are written in the config file itself.
    pub inline: Vec<(Prefix, Option<Time>)>,
    /// Aggregated.
    pub exclude: Vec<Prefix>,
    pub min_prefix4: u8,
    pub min_prefix6: u8,
}

impl SetConfig {
    /// Adds the file's expiring entries to the list of its lasting ones.
    pub fn with_inline(&self, list: Arc<List>) -> Entries {
        let mut entries = Entries::from(list);
        for &(prefix, expiry) in self.inline.iter().filter(|(_, expiry)| expiry.is_some()) {
            entries.add(prefix, expiry);
        }
        entries
    }

    pub fn check_width(&self, prefix: Prefix) -> Result<()> {
        let (key, least) = match prefix.family() {
            Family::V4 => ("min_prefix4", self.min_prefix4),
            Family::V6 => ("min_prefix6", self.min_prefix6),
        };
        if prefix.length() < least {
            bail!(
                Invalid,
                "{prefix} is wider than {key} = {least} allows; narrow it, or lower {key}"
            );
        }
        Ok(())
    }

    /// Refuses a list with an entry that is too wide, or drops those and returns how many.
    pub fn enforce_width<T>(
        &self,
        entries: &mut Vec<T>,
        prefix: impl Fn(&T) -> Prefix,
        skip: bool,
    ) -> Result<usize> {
        let before = entries.len();
        if skip {
            entries.retain(|entry| self.check_width(prefix(entry)).is_ok());
        } else {
            entries.iter().try_for_each(|entry| self.check_width(prefix(entry)))?;
        }
        Ok(before - entries.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    File,
    Runtime,
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::File { "file" } else { "runtime" })
    }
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
    /// A holder stays here without entries, and keeps the set alive without the file.
    pub runtime: BTreeMap<Holder, Entries>,
}

/// Always holds `block`.
pub type Sets = BTreeMap<Name, Set>;

impl Set {
    /// An entry counts once for each holder.
    pub fn len(&self) -> usize {
        self.holders().map(|(_, entries)| entries.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn in_runtime(&self) -> bool {
        !self.runtime.is_empty()
    }

    pub fn bans_by_limits(&self) -> usize {
        self.runtime.iter().filter(|(holder, _)| holder.is_a_limit()).map(|it| it.1.len()).sum()
    }

    pub fn held_by(&self, holder: &Holder) -> &Entries {
        self.runtime.get(holder).unwrap_or(Entries::none())
    }

    pub fn held_by_mut(&mut self, holder: &Holder) -> &mut Entries {
        self.runtime.entry(holder.clone()).or_default()
    }

    pub fn exclude(&self) -> &[Prefix] {
        self.config.as_ref().map_or(&[], |config| &config.exclude)
    }

    /// The excluded prefix that holds all of `inner`.
    pub fn exclusion(&self, inner: Prefix) -> Option<Prefix> {
        container(self.exclude(), inner)
    }

    /// The file comes first.
    pub fn holders(&self) -> impl Iterator<Item = (&Holder, &Entries)> {
        [(Holder::file(), &self.file)].into_iter().chain(&self.runtime)
    }

    /// Each holder's entries here and in `later`.
    pub fn paired_with<'a>(
        &'a self,
        later: &'a Self,
    ) -> impl Iterator<Item = (&'a Entries, &'a Entries)> {
        let holders = self.runtime.keys().merge(later.runtime.keys()).dedup();
        let runtime = holders.map(|holder| (self.held_by(holder), later.held_by(holder)));
        [(&self.file, &later.file)].into_iter().chain(runtime)
    }

    /// Makes here the single edits that led from one state of the set to a later one.
    pub fn replay(&mut self, from: &Self, to: &Self) {
        for (holder, entries) in &to.runtime {
            let own = self.held_by_mut(holder);
            for (prefix, _) in entries.edits_since(from.held_by(holder)) {
                own.put(prefix, entries.get(prefix).map_or(Edit::Removed, Edit::Added));
            }
        }
    }

    /// The narrowest entry that holds all of `inner`, excluded or not.
    pub fn container(&self, inner: Prefix) -> Option<Entry<'_>> {
        let found = self
            .holders()
            .filter_map(|(holder, it)| Some(Entry::new(holder, it.container(inner)?)));
        found.max_by_key(|entry| entry.prefix.length())
    }

    /// An entry that makes all or a part of `prefix` a member.
    pub fn overlap(&self, prefix: Prefix) -> Option<Entry<'_>> {
        let is_member = |it: Prefix| self.exclusion(it).is_none();
        let wider = self.container(prefix).filter(|_| is_member(prefix));
        wider.or_else(|| self.inside(prefix).find(|entry| is_member(entry.prefix)))
    }

    /// The entries that are `region` or lie inside it, sorted.
    pub fn inside(&self, region: Prefix) -> impl Iterator<Item = Entry<'_>> {
        let shares = self.holders().filter(|(_, entries)| !entries.is_empty());
        shares.map(move |(holder, it)| it.inside(region).map(|it| Entry::new(holder, it))).kmerge()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        Family::ALL.into_iter().flat_map(|family| self.inside(Prefix::everything(family)))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.paired_with(other).all(|(one, other)| one.is_same(other))
            && self.exclude() == other.exclude()
    }
}
