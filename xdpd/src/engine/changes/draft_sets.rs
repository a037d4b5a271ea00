//! The changes to sets, on a draft.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::criteria::inside;
use xdpd_policy::error::{Result, bail, quoted};
use xdpd_policy::{
    Entries, Entry, Hold, Holder, HolderFilter, Name, Oversight, Set, SetConfig, Share, check_known,
};

use super::change::short_list;
use super::draft::Draft;
use super::request::MAX_COVERS;

/// The limit for one set. Each edit of a set looks at all of its holders.
const MAX_HOLDERS: usize = 256;

impl Draft<'_> {
    /// Returns a holder's entries. Creates the set and the holder if needed, up to `MAX_HOLDERS`.
    fn admit(&mut self, name: &Name, holder: &Holder) -> Result<&mut Entries> {
        let set = self.layers.sets.entry(name.clone()).or_default();
        let has_room = |set: &Set| {
            let names = || set.runtime.keys().map(Holder::shown);
            names().contains(&holder.shown()) || names().dedup().count() < MAX_HOLDERS
        };
        if !set.runtime.contains_key(holder) && !holder.is_reserved() && !has_room(set) {
            set.runtime.retain(|holder, entries| holder.is_a_feed() || !entries.is_empty());
            if !has_room(set) && !holder.is_the_operator() {
                bail!(
                    Exhausted,
                    "set {name} has {MAX_HOLDERS} holders, which is the limit; give fewer names \
                     to --by, and the details to --reason"
                );
            }
        }
        Ok(set.held_by_mut(holder))
    }

    pub fn add_entries(
        &mut self,
        name: &Name,
        holder: &Holder,
        prefixes: &[Prefix],
        hold: &Hold,
        oversight: Oversight,
    ) -> Result<()> {
        self.admit(name, holder)?;
        let (set, mut partly_excluded) = (&self.layers.sets[name], Vec::<Prefix>::new());
        for &prefix in prefixes {
            let checked = set.widths().check_request(prefix, oversight);
            checked.map_err(|cause| cause.prefixed(format!("set {name}")))?;
            if let Some(excluded) = set.exclusion(prefix, &self.layers.sets) {
                bail!(
                    Refused,
                    "{prefix} cannot be in set {name}: the config has {excluded} in its exclude"
                );
            }
            partly_excluded.extend(inside(set.exclude(), prefix).iter().take(8));
        }
        let held = self.admit(name, holder)?;
        let added = prefixes.iter().filter(|&&prefix| held.claim(prefix, hold)).count();
        self.receipt.entries += added as u64;
        if !partly_excluded.is_empty() {
            self.warn(format!("set {name} goes on excluding {}", short_list(&partly_excluded)));
        }
        Ok(())
    }

    pub fn remove_entries(
        &mut self,
        name: &Name,
        holders: &HolderFilter,
        prefixes: &[Prefix],
    ) -> Result<()> {
        check_known("set", name, &self.layers.sets)?;
        let set = self.layers.sets.entry(name.clone()).or_default();
        let mut removed = HashSet::<Prefix>::new();
        for (_, entries) in set.runtime.iter_mut().filter(|(holder, _)| holders.accepts(holder)) {
            removed.extend(prefixes.iter().filter(|&&prefix| entries.remove(prefix)));
        }
        self.receipt.entries += removed.len() as u64;

        let (sets, mut with_narrower) = (&self.layers.sets, Vec::new());
        let set = &sets[name];
        for &prefix in prefixes.iter().filter(|&&prefix| set.exclusion(prefix, sets).is_none()) {
            let was_entry = removed.contains(&prefix);
            let Some(cover) = set.container(prefix) else {
                if !was_entry && set.inside(prefix).next().is_some() {
                    with_narrower.push(prefix);
                }
                continue;
            };
            // Removing one named holder's entry succeeds even if another holder has the address.
            if !was_entry && holders.name.is_none() {
                let cause = self.still_covered(name, prefix, cover);
                if holders.client.is_some() && !holders.accepts(cover.holder) {
                    bail!(Forbidden, "{cause}; the role sets lifts only what it has added itself");
                }
                bail!(Refused, "{cause}");
            }
            if self.receipt.still_covered.len() < MAX_COVERS {
                self.receipt.still_covered.push(self.still_covered(name, prefix, cover));
            }
        }
        if !with_narrower.is_empty() {
            let wider = short_list(&with_narrower);
            self.warn(format!("set {name} has no entry {wider}; the narrower entries there stay"));
        }
        Ok(())
    }

    fn still_covered(&self, name: &Name, prefix: Prefix, cover: Entry<'_>) -> String {
        let exclude = format!("or list the address in exclude under [sets.{name}]");
        let whose = match cover.holder.shown() {
            "operator" => String::new(),
            "file" => format!(": {}", self.owned_by_file("that").message),
            "feed" => format!(": that comes from a feed; wait until it is delisted, {exclude}"),
            "crowdsec" => format!(": that is CrowdSec's; delete it with cscli, {exclude}"),
            "fleet" => format!(": that is the fleet's; remove it with --fleet, {exclude}"),
            other => format!(", which {} holds", quoted(other)),
        };
        format!("{prefix} is still in set {name}, by the entry {}{whose}", cover.prefix)
    }

    /// Changes the entries of a source (a feed, CrowdSec or the fleet) that is still configured.
    pub fn as_source(&mut self, name: &Name, holder: &Holder, change: impl FnOnce(&mut Entries)) {
        change(self.layers.sets.entry(name.clone()).or_default().held_by_mut(holder));
        self.layers.drop_stale_sources();
    }

    pub fn load_set(
        &mut self,
        name: &Name,
        holder: &Holder,
        entries: &Entries,
        since: Instant,
        max_shrink: Option<Share>,
    ) -> Result<()> {
        let removals = self.recent_edits.since(since, name, holder);
        let held = self.admit(name, holder)?;
        let checked =
            max_shrink.map_or(Ok(()), |share| share.check_shrink(held.len(), entries.len()));
        checked.map_err(|cause| cause.prefixed(format!("set {name}")))?;
        let mut loaded = entries.clone();
        // Skip a removal that a rollback or a later load has already undone.
        for prefix in removals.filter(|&prefix| held.get(prefix).is_none()) {
            loaded.remove(prefix);
        }
        *held = loaded;
        self.receipt.entries += entries.len() as u64;
        Ok(())
    }

    /// Removes the operator's entries, or with `all` those of every holder that is not a source.
    pub fn reset_sets(&mut self, all: bool) {
        let mut kept = BTreeSet::new();
        for set in self.layers.sets.values_mut() {
            set.clear_runtime(|holder| all || holder.is_the_operator());
            let others = set.runtime.keys().filter(|holder| !holder.is_a_source());
            kept.extend(others.map(|holder| quoted(holder.shown())));
        }
        self.layers.drop_unowned_sets();
        if !kept.is_empty() {
            let names = short_list(&Vec::from_iter(kept));
            let advice = "`xdpctl reset --all` lifts them too";
            self.warn(format!("the entries of other holders stay ({names}); {advice}"));
        }
    }

    pub fn destroy_set(&mut self, name: &Name) -> Result<()> {
        let Some(set) = self.layers.sets.get_mut(name) else {
            return self.deleted("set", name, false, false);
        };
        let (holders, entries, in_file) = (set.runtime.len(), set.len(), set.config.is_some());
        set.clear_runtime(|_| true);
        self.receipt.entries += (entries - set.len()) as u64;
        let (was_there, in_fleet) =
            (set.runtime.len() < holders, set.runtime.contains_key(Holder::fleet()));
        self.layers.drop_unowned_sets();
        if in_fleet {
            self.warn(format!("set {name} keeps the fleet's entries; remove those with --fleet"));
        }
        if name.is_block() || in_fleet {
            Ok(())
        } else {
            self.deleted("set", name, was_there, in_file)
        }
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
