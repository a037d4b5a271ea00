//! A set of addresses: the file's entries and the runtime ones, less what is excluded.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_lists::{Family, Prefix};

use super::criteria::container;
use super::entries::Entries;
use super::name::Name;
use super::time::Time;
use crate::error::{Result, bail};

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
pub struct Entry {
    pub prefix: Prefix,
    pub layer: Layer,
    pub expires_at: Option<Time>,
}

#[derive(Clone, Debug, Default)]
pub struct Set {
    /// Present if the file defines the set.
    pub config: Option<Arc<SetConfig>>,
    pub file: Entries,
    /// Whether the API has used the set, which keeps it alive without the file.
    pub in_runtime: bool,
    pub runtime: Entries,
}

/// Always holds `block`.
pub type Sets = BTreeMap<Name, Set>;

impl Set {
    pub fn len(&self) -> usize {
        self.file.len() + self.runtime.len()
    }

    pub fn exclude(&self) -> &[Prefix] {
        self.config.as_ref().map_or(&[], |config| &config.exclude)
    }

    /// The excluded prefix that holds all of `inner`.
    pub fn exclusion(&self, inner: Prefix) -> Option<Prefix> {
        container(self.exclude(), inner)
    }

    pub fn layers(&self) -> [(Layer, &Entries); 2] {
        [(Layer::File, &self.file), (Layer::Runtime, &self.runtime)]
    }

    /// The narrowest entry that holds all of `inner`, excluded or not.
    pub fn container(&self, inner: Prefix) -> Option<Entry> {
        let found = self.layers().into_iter().filter_map(|(layer, entries)| {
            entries.container(inner).map(|(prefix, expires_at)| Entry { prefix, layer, expires_at })
        });
        found.max_by_key(|entry| entry.prefix.length())
    }

    /// An entry that makes all or a part of `prefix` a member.
    pub fn overlap(&self, prefix: Prefix) -> Option<Entry> {
        let is_member = |it: Prefix| self.exclusion(it).is_none();
        let wider = self.container(prefix).filter(|_| is_member(prefix));
        wider.or_else(|| self.inside(prefix).find(|entry| is_member(entry.prefix)))
    }

    /// The entries that are `region` or lie inside it, sorted.
    pub fn inside(&self, region: Prefix) -> impl Iterator<Item = Entry> {
        let [file, runtime] = self.layers().map(|(layer, entries)| {
            entries.inside(region).map(move |(prefix, expires_at)| Entry {
                prefix,
                layer,
                expires_at,
            })
        });
        file.merge(runtime)
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        Family::ALL.into_iter().flat_map(|family| self.inside(Prefix::everything(family)))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.file.is_same(&other.file)
            && self.runtime.is_same(&other.runtime)
            && self.exclude() == other.exclude()
    }
}
