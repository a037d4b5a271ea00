//! All that the guard knows, and one step of its work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::time::ClockId;
use xdpd_guard::Measure;
use xdpd_policy::text::AnyOf;
use xdpd_policy::{DeviceName, GuardMode, Holder, Name, Rule};

use super::journal::Journal;
use super::surroundings::Surroundings;
use super::watch::Watch;
use crate::engine::{Handle, Snapshot};
use crate::services::sampling::Batch;

/// After a search it rests so many times as long, which holds searching to 2% of a core.
const REST: u32 = 50;

pub struct Board {
    pub watches: BTreeMap<DeviceName, Watch>,
    pub journal: Journal,
    /// Why its rules are not in force.
    pub refusal: Option<String>,
    next_search: Instant,
}

impl Board {
    /// Goes on with the attacks and the rules that an earlier daemon has left. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let (journal, now) = (Journal::open(engine), Instant::now());
        let mut watches = BTreeMap::new();
        for attack in journal.attacks.iter().filter(|it| !it.is_over) {
            let mut attack = attack.clone();
            let layers = &engine.snapshot().state.layers;
            for rule in &mut attack.rules {
                rule.is_active &= layers.guard.iter().any(|it| it.name == rule.name);
            }
            let interface = attack.interface.clone();
            watch_of(&mut watches, &interface).attack = Some(attack);
        }
        for rule in engine.snapshot().state.layers.guard.iter() {
            for interface in rule.interfaces.iter() {
                let measure = Measure::of_rule(rule);
                watch_of(&mut watches, interface).hold(rule.name.clone(), measure, now);
            }
        }
        Self { watches, journal, refusal: None, next_search: now }
    }

    pub fn step(&mut self, batch: &Batch, snapshot: &Snapshot, around: &Surroundings) {
        let (now, sets) = (Instant::now(), &snapshot.state.layers.sets);
        let samples = batch.samples().into_iter().filter(|it| !around.excludes(it, sets));
        let mut samples = samples.into_group_map_by(|it| it.interface);
        for (name, slot) in around.interfaces() {
            let own = samples.remove(&slot).unwrap_or_default();
            watch_of(&mut self.watches, name).add(own, batch.seconds, around, now);
        }
        let mut new_name = self.namer(snapshot);
        // An operator's new rule has taken the name.
        let others = &snapshot.policy.rules[snapshot.policy.guard_rules()..];
        for watch in self.watches.values_mut().filter(|it| !it.rules.is_empty()) {
            watch.rename(|name| others.iter().any(|it| it.name == *name).then(&mut new_name));
        }
        if now >= self.next_search {
            let start = cpu_time();
            self.watches.values_mut().for_each(|it| it.search(around, now, &mut new_name));
            self.next_search = now + cpu_time().saturating_sub(start) * REST;
        }
        self.keep_only(snapshot, |name| snapshot.policy.interfaces.contains_key(name));
    }

    /// Gives the lowest numbers that are free, so that the metrics get few series.
    fn namer<'a>(&self, snapshot: &'a Snapshot) -> impl FnMut() -> Name + use<'a> {
        let held = self.watches.values().flat_map(|it| &it.rules).map(|it| it.name.clone());
        let (held, mut numbers) = (held.collect::<BTreeSet<_>>(), 1u32..);
        move || {
            let mut names = numbers.by_ref().map(Name::of_guard);
            let is_free =
                |name: &Name| !held.contains(name) && snapshot.policy.rule_position(name).is_none();
            names.find(is_free).unwrap_or_else(|| Name::of_guard(0))
        }
    }

    /// Stands down on the other interfaces, and brings the journal up to date.
    pub fn keep_only(&mut self, snapshot: &Snapshot, is_watched: impl Fn(&DeviceName) -> bool) {
        self.watches.retain(|name, watch| {
            if !is_watched(name) {
                watch.stand_down();
            }
            watch.attack.iter_mut().for_each(|it| self.journal.record(it, &snapshot.policy.guard));
            watch.attack.take_if(|it| it.is_over);
            is_watched(name)
        });
    }

    /// Those that should be in force.
    pub fn rules(&self, mode: GuardMode) -> Arc<[Arc<Rule>]> {
        let watches = self.watches.iter().filter(|_| mode == GuardMode::Enforce);
        let held = watches
            .flat_map(|(interface, watch)| watch.rules.iter().map(move |it| (interface, it)));
        let rules = held.map(|(interface, it)| Rule {
            holder: Holder::guard().clone(),
            interfaces: AnyOf::from(interface.clone()),
            ..it.measure.rule(it.name.clone())
        });
        rules.map(Arc::new).collect()
    }
}

fn watch_of<'a>(watches: &'a mut BTreeMap<DeviceName, Watch>, name: &DeviceName) -> &'a mut Watch {
    watches.entry(name.clone()).or_insert_with(|| Watch::new(name.clone()))
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
