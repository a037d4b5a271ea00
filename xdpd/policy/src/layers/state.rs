//! The four layers of a policy: the config file, the runtime, the fleet and the guard.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Result, bail, one_line};
use crate::{ApiConfig, DeviceName, Fleet, Name, Policy, Rule, Set, Sets, Time};

#[derive(Clone, Debug, Default)]
pub struct FileLayer {
    pub path: PathBuf,
    /// The folder that relative paths in the file start from.
    pub base_dir: PathBuf,
    pub text: Arc<str>,
    /// The included files, with their texts.
    pub drop_ins: Vec<(PathBuf, Arc<str>)>,
    /// The `include` patterns whose folder did not exist.
    pub missing: Vec<PathBuf>,
    pub policy: Policy,
    pub api: Option<ApiConfig>,
    pub fleet: Option<Fleet>,
}

impl FileLayer {
    /// Returns the path and the text of the config file, and then of each drop-in.
    pub fn parts(&self) -> impl DoubleEndedIterator<Item = (&Path, &str)> {
        let drop_ins = self.drop_ins.iter().map(|(path, text)| (&**path, &**text));
        [(&*self.path, &*self.text)].into_iter().chain(drop_ins)
    }

    pub fn has_same_text(&self, other: &Self) -> bool {
        (&self.text, &self.drop_ins) == (&other.text, &other.drop_ins)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuntimeLayer {
    pub policy: Policy,
    /// The config file's interfaces that were detached, and stay so until attached again.
    pub detached: BTreeSet<DeviceName>,
}

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Layers {
    pub file: Arc<FileLayer>,
    pub runtime: Arc<RuntimeLayer>,
    /// The guard's rules. In `enforce` mode they come before all other rules.
    pub guard: Arc<[Arc<Rule>]>,
    /// The fleet's rules, including those that this host cannot use.
    pub fleet: Arc<[Arc<Rule>]>,
    pub sets: Sets,
}

impl Default for Layers {
    fn default() -> Self {
        let sets = [(Name::block(), Set::default())].into();
        let (file, runtime, guard, fleet) = Default::default();
        Self { file, runtime, guard, fleet, sets }
    }
}

impl Layers {
    /// Takes the file's layer and the file's part of each set from `other`, and keeps the rest.
    pub fn replace_file(&mut self, other: &Self) {
        self.file = other.file.clone();
        for name in other.sets.keys() {
            self.sets.entry(name.clone()).or_default();
        }
        for (name, set) in &mut self.sets {
            let new = other.sets.get(name).cloned().unwrap_or_default();
            set.drop_feeds_left_out_of(&new);
            (set.config, set.file) = (new.config, new.file);
        }
        self.drop_stale_sources();
    }

    /// Refuses a config if a drop-in folder is gone, or a set's lists shrank beyond `max_shrink`.
    pub fn check_losses(&self, before: &Self) -> Result<()> {
        for pattern in &self.file.missing {
            let folder =
                pattern.ancestors().find(|path| !xdpd_lists::is_glob(path)).unwrap_or(pattern);
            if before.file.drop_ins.iter().any(|(path, _)| path.starts_with(folder)) {
                let folder = one_line(&folder.display().to_string());
                let advice = "put it back, or take it out of include";
                bail!(Refused, "{folder} is gone, with its drop-ins; {advice}");
            }
        }
        self.sets.iter().try_for_each(|(name, set)| {
            let old =
                before.sets.get(name).and_then(|old| Some((old.config.as_ref()?, old.file.len())));
            let Some((new, (old, count))) = set.config.as_ref().zip(old) else { return Ok(()) };
            let is_read_alike = (&new.files, &new.options) == (&old.files, &old.options);
            let max = new.max_shrink.filter(|_| is_read_alike && !new.files.is_empty());
            let checked = max.map_or(Ok(()), |share| share.check_shrink(count, set.file.len()));
            checked.map_err(|cause| cause.prefixed(format!("set {name}")))
        })
    }

    pub fn drop_unowned_sets(&mut self) {
        self.sets.retain(|name, set| name.is_block() || set.config.is_some() || set.in_runtime());
    }

    /// Whether `self` and `other` are sure to resolve to the same policy. Compares only pointers.
    pub fn resolves_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
            && Arc::ptr_eq(&self.runtime, &other.runtime)
            && Arc::ptr_eq(&self.guard, &other.guard)
            && Arc::ptr_eq(&self.fleet, &other.fleet)
            && other.sets.keys().all(|name| self.sets.contains_key(name))
            // A new set may make a fleet rule valid that was left out before.
            && (self.fleet.is_empty() || self.sets.len() == other.sets.len())
    }

    /// Whether every set has the same entries and exclusions in `self` and `other`.
    pub fn has_same_entries(&self, other: &Self) -> bool {
        let empty = Set::default();
        self.sets.keys().chain(other.sets.keys()).all(|name| {
            self.sets.get(name).unwrap_or(&empty).is_same(other.sets.get(name).unwrap_or(&empty))
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let has_same_holders = |(name, set): (&Name, &Set)| {
            other.sets.get(name).is_some_and(|theirs| theirs.runtime.keys().eq(set.runtime.keys()))
        };
        let same_file = |this: &FileLayer, other: &FileLayer| {
            this.has_same_text(other) && (&this.path, &this.policy) == (&other.path, &other.policy)
        };
        (Arc::ptr_eq(&self.file, &other.file) || same_file(&self.file, &other.file))
            && (Arc::ptr_eq(&self.runtime, &other.runtime) || self.runtime == other.runtime)
            && self.guard == other.guard
            && (Arc::ptr_eq(&self.fleet, &other.fleet) || self.fleet == other.fleet)
            && self.sets.len() == other.sets.len()
            && self.sets.iter().all(has_same_holders)
            && self.has_same_entries(other)
    }

    pub fn next_entry_deadline(&self) -> Option<Time> {
        let holders = self.sets.values().flat_map(Set::holders);
        holders.filter_map(|(_, entries)| entries.next_deadline()).min()
    }

    pub fn next_rule_deadline(&self) -> Option<Time> {
        let local = [&self.file.policy, &self.runtime.policy].map(Policy::next_deadline);
        local.into_iter().chain(self.fleet.iter().map(|rule| rule.expires_at)).flatten().min()
    }

    pub fn expire(&mut self, now: Time) {
        self.expire_entries(now, usize::MAX);
        self.expire_rules(now);
    }

    /// Removes up to `max` expired entries, and returns how many it removed.
    pub fn expire_entries(&mut self, now: Time, max: usize) -> usize {
        let all =
            self.sets.values_mut().flat_map(|set| set.runtime.values_mut().chain([&mut set.file]));
        all.fold(0, |ended, entries| ended + entries.expire(now, max - ended))
    }

    pub fn expire_rules(&mut self, now: Time) {
        let is_due = |policy: &Policy| policy.next_deadline().is_some_and(|time| time <= now);
        if is_due(&self.file.policy) {
            Arc::make_mut(&mut self.file).policy.expire(now);
        }
        if is_due(&self.runtime.policy) {
            Arc::make_mut(&mut self.runtime).policy.expire(now);
        }
        let lasts = |rule: &&Arc<Rule>| rule.expires_at.is_none_or(|time| time > now);
        if !self.fleet.iter().all(|rule| lasts(&rule)) {
            self.fleet = self.fleet.iter().filter(lasts).cloned().collect();
        }
    }
}
