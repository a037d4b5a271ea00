//! The changes to sets, on a draft.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use xdpd_lists::Prefix;

use super::change::some;
use super::draft::Draft;
use xdpd_policy::criteria::inside;
use xdpd_policy::error::{Result, bail};
use xdpd_policy::{Edit, Entries, Holder, Layer, Name, SetConfig, Time, check_known, outlasts};

impl Draft<'_> {
    pub fn add_entries(
        &mut self,
        name: &Name,
        holder: &Holder,
        prefixes: &[Prefix],
        expiry: Option<Time>,
    ) -> Result<()> {
        let set = self.layers.sets.entry(name.clone()).or_default();
        let (mut partly_excluded, mut listed) = (Vec::<Prefix>::new(), Vec::new());
        for &prefix in prefixes {
            if let Some(config) = &set.config {
                config
                    .check_width(prefix)
                    .map_err(|cause| cause.prefixed(format!("set {name}")))?;
            }
            if let Some(excluded) = set.exclusion(prefix) {
                bail!(
                    Refused,
                    "{prefix} cannot be in set {name}: the config has {excluded} in its exclude"
                );
            }
            partly_excluded.extend(inside(set.exclude(), prefix).iter().take(8));
            if set.held_by_mut(holder).add(prefix, expiry) {
                self.receipt.entries += 1;
            } else if set.held_by(holder).list().has(prefix) {
                listed.push(prefix);
            }
        }
        if !listed.is_empty() {
            self.warn(format!(
                "the list loaded into set {name} has {} already, and a later load may remove that",
                some(&listed)
            ));
        }
        if !partly_excluded.is_empty() {
            self.warn(format!("set {name} goes on excluding {}", some(&partly_excluded)));
        }
        Ok(())
    }

    pub fn remove_entries(
        &mut self,
        name: &Name,
        holder: &Holder,
        prefixes: &[Prefix],
    ) -> Result<()> {
        check_known("set", name, &self.layers.sets)?;
        let set = self.layers.sets.entry(name.clone()).or_default();
        // Nobody but an operator is there to lift the ban of a limit.
        let is_lifted =
            |of: &Holder| of == holder || holder == Holder::operator() && of.is_a_limit();
        let mut removed = HashSet::<Prefix>::new();
        for (_, entries) in set.runtime.iter_mut().filter(|(of, _)| is_lifted(of)) {
            removed.extend(prefixes.iter().filter(|&&prefix| entries.remove(prefix)));
        }
        self.receipt.entries += removed.len() as u64;

        let set = &self.layers.sets[name];
        let mut with_narrower = Vec::new();
        for &prefix in prefixes.iter().filter(|&&prefix| set.exclusion(prefix).is_none()) {
            let was_entry = removed.contains(&prefix);
            let Some(cover) = set.container(prefix) else {
                if !was_entry && set.inside(prefix).next().is_some() {
                    with_narrower.push(prefix);
                }
                continue;
            };
            let mut cause =
                format!("{prefix} is still in set {name}, by the entry {}", cover.prefix);
            if cover.layer == Layer::File {
                cause = format!("{cause}: {}", self.owned_by_file("that").message);
            }
            if !was_entry {
                bail!(Refused, "{cause}");
            }
            // A bound on the size of the answer.
            if self.receipt.still_covered.len() < 100 {
                self.receipt.still_covered.push(cause);
            }
        }
        if !with_narrower.is_empty() {
            let wider = some(&with_narrower);
            self.warn(format!("set {name} has no entry {wider}; the narrower entries there stay"));
        }
        Ok(())
    }

    pub fn load_set(&mut self, name: &Name, holder: &Holder, entries: &Entries, since: Instant) {
        let held = self.layers.sets.entry(name.clone()).or_default().held_by_mut(holder);
        let (mut loaded, now) = (entries.clone(), Time::now());
        // An edit that has been undone since, by a rollback or a later edit, is not made again.
        for (prefix, edit) in self.recent_edits.since(since, name, holder) {
            match (edit, held.get(prefix)) {
                (Edit::Added(asked), Some(present)) if outlasts(asked, Some(now)) => {
                    loaded.add(prefix, if outlasts(asked, present) { present } else { asked });
                }
                (Edit::Removed, None) => drop(loaded.remove(prefix)),
                _ => {}
            }
        }
        let lost: Vec<_> = held.singles().filter(|&it| loaded.get(it).is_none()).collect();
        *held = loaded;
        self.receipt.entries += entries.len() as u64;
        if !lost.is_empty() {
            let what = match (name.is_block(), lost.len()) {
                (true, 1) => "ban",
                (true, _) => "bans",
                (false, 1) => "entry",
                (false, _) => "entries",
            };
            self.warn(format!(
                "the load removed {} single {what} that the list lacks: {}; to have both, name the \
                 list in files under [sets.{name}], or load it into a set of its own",
                lost.len(),
                some(&lost)
            ));
        }
    }

    pub fn destroy_set(&mut self, name: &Name) -> Result<()> {
        let Some(set) = self.layers.sets.get_mut(name) else {
            return self.deleted("set", name, false, false);
        };
        let (was_there, in_file) = (set.in_runtime(), set.config.is_some());
        self.receipt.entries += (set.len() - set.file.len()) as u64;
        set.runtime.clear();
        self.layers.drop_unowned_sets();
        if name.is_block() { Ok(()) } else { self.deleted("set", name, was_there, in_file) }
    }

    pub fn reload_set(
        &mut self,
        name: &Name,
        config: &Arc<SetConfig>,
        entries: &Entries,
    ) -> Result<()> {
        match self.layers.sets.get_mut(name) {
            Some(set) if set.config.as_ref().is_some_and(|now| Arc::ptr_eq(now, config)) => {
                set.file = entries.clone();
                self.receipt.entries += entries.len() as u64;
                Ok(())
            }
            _ => bail!(Conflict, "the config changed while set {name} was being read; try again"),
        }
    }
}
