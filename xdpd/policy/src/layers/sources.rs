//! The entries that feeds, CrowdSec and the fleet hold in the sets, and when they are removed.

use std::collections::BTreeSet;

use crate::rule::criteria::Criterion;
use crate::{Holder, Interface, Layers, Name, Policy, Rule, Set};

impl Set {
    fn feeds(&self) -> Vec<Holder> {
        self.config.iter().flat_map(|config| &config.feeds.urls).map(Holder::of_feed).collect()
    }

    /// Drops the entries of feeds that `later` lacks, unless `later` adds a URL to replace them.
    pub(crate) fn drop_feeds_left_out_of(&mut self, later: &Self) {
        let (old, new) = (self.feeds(), later.feeds());
        if new.iter().all(|holder| old.contains(holder)) {
            self.runtime.retain(|holder, _| !old.contains(holder) || new.contains(holder));
        }
    }

    /// Whether one of the set's URLs has never been fetched.
    pub fn awaits_a_feed(&self) -> bool {
        self.feeds().iter().any(|holder| !self.runtime.contains_key(holder))
    }

    /// Whether the set still has entries from a feed URL that the config has replaced.
    pub fn has_a_former_feed(&self) -> bool {
        let feeds = self.feeds();
        self.runtime.keys().any(|holder| holder.is_a_feed() && !feeds.contains(holder))
    }

    fn reads_like(&self, other: &Self) -> bool {
        let [own, other] = [self, other]
            .map(|set| set.config.as_ref().map(|config| (&config.options, config.widths)));
        own == other
    }
}

impl Layers {
    /// Returns the allow-lists that have not been fetched yet. While such a set is empty, the
    /// policy drops the very clients that it is meant to let in.
    fn unfetched_allow_lists(&self, policy: &Policy) -> BTreeSet<Name> {
        let unfetched = self.sets.iter().filter(|(_, set)| set.awaits_a_feed());
        let names = unfetched.map(|(name, _)| name);
        names.filter(|name| self.is_allow_list(name, policy)).cloned().collect()
    }

    /// Returns the allow-lists that await a fetch now, and did not in `before`. An allow-list that
    /// keeps all its fetched feeds is left out: even if its new URL is down, it still admits every
    /// client that it did before.
    pub fn newly_unfetched_allow_lists(
        &self,
        policy: &Policy,
        before: &Self,
        policy_before: &Policy,
    ) -> BTreeSet<Name> {
        let lists = |layers: &Self, name: &Name| {
            let holders = layers.sets.get(name).into_iter().flat_map(|set| set.runtime.keys());
            holders.filter(|holder| holder.is_a_feed()).cloned().collect::<BTreeSet<_>>()
        };
        let keeps_its_lists = |name: &Name| {
            let had = lists(before, name);
            before.is_allow_list(name, policy_before)
                && !had.is_empty()
                && had.is_subset(&lists(self, name))
        };
        let mut names =
            &self.unfetched_allow_lists(policy) - &before.unfetched_allow_lists(policy_before);
        names.retain(|name| !keeps_its_lists(name));
        names
    }

    fn is_allow_list(&self, name: &Name, policy: &Policy) -> bool {
        self.sets.values().any(|set| set.exclude_sets().contains(name))
            || policy.spares_members_of(name)
    }

    /// Returns the sets that must be fetched before `config` can replace the file's layer.
    pub fn to_fetch_before(&self, config: &Self) -> BTreeSet<Name> {
        let mut next = self.clone();
        next.replace_file(config);
        if !next.sets.values().any(Set::awaits_a_feed) {
            return BTreeSet::new();
        }
        // Layers that cannot be merged need no fetch, because they are refused anyway.
        let [before, after] = [self, &next].map(|layers| layers.resolve().unwrap_or_default());
        next.newly_unfetched_allow_lists(&after, self, &before)
    }

    /// Removes the entries and rules of sources that the config no longer has.
    pub fn drop_stale_sources(&mut self) {
        let has_fleet = self.file.fleet.is_some();
        if !has_fleet && !self.fleet.is_empty() {
            self.fleet = Default::default();
        }
        for set in self.sets.values_mut() {
            let feeds = set.feeds();
            // When a feed's URL changes, the old entries stay until the new URL has been fetched.
            let awaits_a_feed = set.awaits_a_feed();
            let has_crowdsec = set.config.as_ref().is_some_and(|config| config.crowdsec.is_some());
            set.runtime.retain(|holder, _| match holder {
                _ if holder.is_a_feed() => awaits_a_feed || feeds.contains(holder),
                _ if holder == Holder::crowdsec() => has_crowdsec,
                _ => has_fleet || holder != Holder::fleet(),
            });
        }
        self.drop_unowned_sets();
    }

    /// Copies what the guard, feeds, CrowdSec and fleet hold in `later`, to survive a rollback.
    pub fn keep_defences_of(&mut self, later: &Self) {
        self.guard = later.guard.clone();
        if later.file.fleet.is_some() {
            self.fleet = later.fleet.clone();
        }
        for (name, set) in &later.sets {
            let own = self.sets.entry(name.clone()).or_default();
            // Do not keep a feed that was read with other options: its entries may be the mistake.
            let keeps_feeds = own.reads_like(set);
            let is_kept = |holder: &Holder| {
                if holder.is_a_feed() { keeps_feeds } else { holder.is_a_source() }
            };
            let kept = set.runtime.iter().filter(|(holder, _)| is_kept(holder));
            own.runtime.extend(kept.map(|(holder, entries)| (holder.clone(), entries.clone())));
        }
        self.drop_stale_sources();
    }
}

impl Policy {
    /// Whether a packet may be dropped only because its address is missing from the set.
    fn spares_members_of(&self, set: &Name) -> bool {
        let drops_by_default = self.interfaces.values().any(Interface::drops_by_default);
        let last_restriction = self.rules.iter().rposition(|rule| rule.restricts());
        let by_rule = self.rules.iter().enumerate().any(|(position, rule)| {
            let (for_members, for_others) = rule.names_set(set);
            let may_drop_later = drops_by_default || last_restriction > Some(position);
            for_others && rule.restricts() || for_members && rule.action.admits() && may_drop_later
        });
        by_rule || self.guard.is_on() && self.guard.excluded_sets().any(|name| name == set)
    }

    /// Whether a rule drops or limits the members of the set.
    pub fn restricts_members_of(&self, set: &Name) -> bool {
        self.rules.iter().any(|rule| rule.restricts() && rule.names_set(set).0)
    }
}

impl Rule {
    /// Returns whether the rule has `@set`, and whether it has `!@set`.
    fn names_set(&self, set: &Name) -> (bool, bool) {
        self.matches.iter().fold((false, false), |found, condition| match condition.criterion() {
            Criterion::Addresses(among, except) => {
                (found.0 || among.sets.contains(set), found.1 || except.sets.contains(set))
            }
            _ => found,
        })
    }
}
