//! The shares that feeds, CrowdSec and the fleet have in the sets. They follow the config alone.

use itertools::Itertools;

use crate::layers::Layers;
use crate::name::Holder;

impl Layers {
    /// Takes away what the sources hold that the config no longer has.
    pub fn drop_stale_sources(&mut self) {
        let has_fleet = self.file.fleet.is_some();
        if !has_fleet && !self.fleet.is_empty() {
            self.fleet = Default::default();
        }
        for set in self.sets.values_mut() {
            let urls = set.config.iter().flat_map(|config| &config.feeds.urls);
            let feeds = urls.map(Holder::of_feed).collect_vec();
            // The list of a URL that was changed stays until the new one has arrived.
            let awaits_a_feed = feeds.iter().any(|holder| !set.runtime.contains_key(holder));
            let has_crowdsec = set.config.as_ref().is_some_and(|config| config.crowdsec.is_some());
            set.runtime.retain(|holder, _| match holder {
                _ if holder.is_a_feed() => awaits_a_feed || feeds.contains(holder),
                _ if holder == Holder::crowdsec() => has_crowdsec,
                _ => has_fleet || holder != Holder::fleet(),
            });
        }
        self.drop_unowned_sets();
    }

    /// For a rollback, which undoes nothing that the guard and the sources have done meanwhile.
    pub fn keep_defences_of(&mut self, later: &Self) {
        self.guard = later.guard.clone();
        if later.file.fleet.is_some() {
            self.fleet = later.fleet.clone();
        }
        for (name, set) in &later.sets {
            for (holder, entries) in set.runtime.iter().filter(|(holder, _)| holder.is_a_source()) {
                *self.sets.entry(name.clone()).or_default().held_by_mut(holder) = entries.clone();
            }
        }
        self.drop_stale_sources();
    }
}
