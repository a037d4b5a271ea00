//! The shares that feeds, CrowdSec and the fleet have in the sets. They follow the config alone.

use crate::layers::Layers;
use crate::name::Holder;
use crate::set::Set;

impl Set {
    fn feeds(&self) -> Vec<Holder> {
        self.config.iter().flat_map(|config| &config.feeds.urls).map(Holder::of_feed).collect()
    }

    /// A URL that goes without another coming in its place takes its list along at once.
    pub(crate) fn drop_feeds_left_out_of(&mut self, later: &Self) {
        let (old, new) = (self.feeds(), later.feeds());
        if new.iter().all(|holder| old.contains(holder)) {
            self.runtime.retain(|holder, _| !old.contains(holder) || new.contains(holder));
        }
    }

    /// Whether it still has the list of a URL that another has replaced.
    pub fn has_a_former_feed(&self) -> bool {
        let feeds = self.feeds();
        self.runtime.keys().any(|holder| holder.is_a_feed() && !feeds.contains(holder))
    }

    fn reads_like(&self, other: &Self) -> bool {
        let [own, other] =
            [self, other].map(|set| set.config.as_ref().map(|it| (&it.options, it.widths)));
        own == other
    }
}

impl Layers {
    /// Takes away what the sources hold that the config no longer has.
    pub fn drop_stale_sources(&mut self) {
        let has_fleet = self.file.fleet.is_some();
        if !has_fleet && !self.fleet.is_empty() {
            self.fleet = Default::default();
        }
        for set in self.sets.values_mut() {
            let feeds = set.feeds();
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
            let own = self.sets.entry(name.clone()).or_default();
            // A list that was read with the options that are being undone may be the very mistake.
            let keeps_feeds = own.reads_like(set);
            let is_kept = |it: &Holder| if it.is_a_feed() { keeps_feeds } else { it.is_a_source() };
            let kept = set.runtime.iter().filter(|(holder, _)| is_kept(holder));
            own.runtime.extend(kept.map(|(holder, entries)| (holder.clone(), entries.clone())));
        }
        self.drop_stale_sources();
    }
}
