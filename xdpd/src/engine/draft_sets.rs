//! The changes to sets, on a draft.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use xdpd_lists::Prefix;

use super::change::some;
use super::draft::Draft;
use xdpd_policy::criteria::inside;
use xdpd_policy::error::{Result, bail, quoted};
use xdpd_policy::{
    Edit, Entries, Entry, Hold, Holder, Name, Set, SetConfig, Share, Time, check_known, outlasts,
};

/// Of one set. Each edit of the set looks at them all.
const MOST_HOLDERS: usize = 256;
/// A bound on the size of the answer.
const MOST_COVERS: usize = 100;

impl Draft<'_> {
    /// Makes room for a holder's entries, in a set that is created if need be.
    fn admit(&mut self, name: &Name, holder: &Holder) -> Result<&mut Entries> {
        let set = self.layers.sets.entry(name.clone()).or_default();
        let is_full = |set: &Set| set.runtime.len() >= MOST_HOLDERS;
        if !set.runtime.contains_key(holder) && !holder.is_reserved() && is_full(set) {
            set.runtime.retain(|holder, entries| holder.is_a_feed() || !entries.is_empty());
            if is_full(set) && holder != Holder::operator() {
                bail!(
                    Exhausted,
                    "set {name} has {MOST_HOLDERS} holders, which is the limit; give fewer names \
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
    ) -> Result<()> {
        self.admit(name, holder)?;
        let (set, mut partly_excluded) = (&self.layers.sets[name], Vec::<Prefix>::new());
        for &prefix in prefixes {
            set.widths().check(prefix).map_err(|cause| cause.prefixed(format!("set {name}")))?;
            if let Some(excluded) = set.exclusion(prefix, &self.layers.sets) {
                bail!(
                    Refused,
                    "{prefix} cannot be in set {name}: the config has {excluded} in its exclude"
                );
            }
            partly_excluded.extend(inside(set.exclude(), prefix).iter().take(8));
        }
        let (held, mut listed, mut count) = (self.admit(name, holder)?, Vec::new(), 0);
        for &prefix in prefixes {
            if held.claim(prefix, hold) {
                count += 1;
            } else if held.list().has(prefix) {
                listed.push(prefix);
            }
        }
        self.receipt.entries += count;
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
        holder: Option<&Holder>,
        prefixes: &[Prefix],
    ) -> Result<()> {
        check_known("set", name, &self.layers.sets)?;
        let set = self.layers.sets.entry(name.clone()).or_default();
        let is_lifted = |of: &Holder| holder.map_or(!of.is_a_source(), |holder| holder == of);
        let mut removed = HashSet::<Prefix>::new();
        for (_, entries) in set.runtime.iter_mut().filter(|(of, _)| is_lifted(of)) {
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
            // One holder's unban has done its work, whoever else holds the address.
            if !was_entry && holder.is_none() {
                bail!(Refused, "{}", self.still_covered(name, prefix, cover));
            }
            if self.receipt.still_covered.len() < MOST_COVERS {
                self.receipt.still_covered.push(self.still_covered(name, prefix, cover));
            }
        }
        if !with_narrower.is_empty() {
            let wider = some(&with_narrower);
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

    /// A change that comes just after its source has left the config has no effect.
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
        let recent_edits = self.recent_edits.since(since, name, holder);
        let held = self.admit(name, holder)?;
        let checked = max_shrink.map_or(Ok(()), |it| it.check_shrink(held.len(), entries.len()));
        checked.map_err(|cause| cause.prefixed(format!("set {name}")))?;
        let (mut loaded, now) = (entries.clone(), Time::now());
        // An edit that has been undone since, by a rollback or a later edit, is not made again.
        for (prefix, edit) in recent_edits {
            match (edit, held.get(prefix)) {
                (Edit::Added(asked), Some(present)) if outlasts(asked.expiry, Some(now)) => {
                    let expiry =
                        if outlasts(asked.expiry, present) { present } else { asked.expiry };
                    loaded.claim(prefix, &Hold { expiry, ..asked.clone() });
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
                "the load removed {} single {what} that the list lacks: {}; to have both, load \
                 the list under a name of its own, with --by",
                lost.len(),
                some(&lost)
            ));
        }
        Ok(())
    }

    pub fn destroy_set(&mut self, name: &Name) -> Result<()> {
        let Some(set) = self.layers.sets.get_mut(name) else {
            return self.deleted("set", name, false, false);
        };
        let (holders, entries, in_file) = (set.runtime.len(), set.len(), set.config.is_some());
        set.clear_runtime();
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
