//! The detectors of all interfaces, and one step of the guard's work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use nix::time::ClockId;
use xdpd_guard::Measure;
use xdpd_policy::text::AnyOf;
use xdpd_policy::{DeviceName, GuardMode, Holder, Name, Rule};

use super::detector::Detector;
use super::host_facts::HostFacts;
use super::journal::Journal;
use crate::engine::{Handle, Snapshot};
use crate::services::sampling::Batch;

/// The pause after a search, as a multiple of its CPU time. This caps searching at 2% of a core.
const REST: u32 = 50;

pub struct Detectors {
    pub by_interface: BTreeMap<DeviceName, Detector>,
    pub journal: Journal,
    /// Why the engine has refused the guard's rules.
    pub refusal: Option<String>,
    next_search: Instant,
}

impl Detectors {
    /// Resumes the attacks and the rules that an earlier daemon has stored. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let (journal, now) = (Journal::open(engine), Instant::now());
        let mut by_interface = BTreeMap::new();
        for attack in journal.attacks.iter().filter(|attack| !attack.is_over) {
            let mut attack = attack.clone();
            let layers = &engine.snapshot().state.layers;
            for rule in &mut attack.rules {
                rule.is_active &= layers.guard.iter().any(|stored| stored.name == rule.name);
            }
            let interface = attack.interface.clone();
            detector_of(&mut by_interface, &interface).attack = Some(attack);
        }
        for rule in engine.snapshot().state.layers.guard.iter() {
            for interface in rule.interfaces.iter() {
                let measure = Measure::of_rule(rule);
                detector_of(&mut by_interface, interface).hold(rule.name.clone(), measure, now);
            }
        }
        Self { by_interface, journal, refusal: None, next_search: now }
    }

    pub fn step(&mut self, batch: &Batch, snapshot: &Snapshot, facts: &HostFacts) {
        let (now, sets) = (Instant::now(), &snapshot.state.layers.sets);
        let samples = batch.samples().into_iter().filter(|sample| !facts.excludes(sample, sets));
        let mut samples = samples.into_group_map_by(|sample| sample.interface);
        for (name, slot) in facts.interfaces() {
            let own = samples.remove(&slot).unwrap_or_default();
            detector_of(&mut self.by_interface, name).add(own, batch.seconds, facts, now);
        }
        let mut new_name = self.namer(snapshot);
        // Rename any guard rule whose name an operator's new rule has taken.
        let others = &snapshot.policy.rules[snapshot.policy.guard_rules()..];
        for detector in self.by_interface.values_mut().filter(|detector| !detector.rules.is_empty())
        {
            detector
                .rename(|name| others.iter().any(|rule| rule.name == *name).then(&mut new_name));
        }
        if now >= self.next_search {
            let start = cpu_time();
            self.by_interface
                .values_mut()
                .for_each(|detector| detector.search(facts, now, &mut new_name));
            self.next_search = now + cpu_time().saturating_sub(start) * REST;
        }
        self.keep_only(snapshot, |name| snapshot.policy.interfaces.contains_key(name));
    }

    /// Returns a generator of rule names. It reuses low numbers, to limit the Prometheus series.
    fn namer<'a>(&self, snapshot: &'a Snapshot) -> impl FnMut() -> Name + use<'a> {
        let rules = self.by_interface.values().flat_map(|detector| &detector.rules);
        let held = rules.map(|rule| rule.name.clone());
        let (held, mut numbers) = (held.collect::<BTreeSet<_>>(), 1u32..);
        move || {
            let mut names = numbers.by_ref().map(Name::of_guard);
            let is_free =
                |name: &Name| !held.contains(name) && snapshot.policy.rule_position(name).is_none();
            names.find(is_free).unwrap_or_else(|| Name::of_guard(0))
        }
    }

    /// Ends the attacks on interfaces that are no longer watched, and updates the journal.
    pub fn keep_only(&mut self, snapshot: &Snapshot, is_watched: impl Fn(&DeviceName) -> bool) {
        self.by_interface.retain(|name, detector| {
            if !is_watched(name) {
                detector.stand_down();
            }
            if let Some(attack) = &mut detector.attack {
                self.journal.record(attack, &snapshot.policy.guard);
            }
            detector.attack.take_if(|attack| attack.is_over);
            is_watched(name)
        });
    }

    pub fn rules(&self, mode: GuardMode) -> Arc<[Arc<Rule>]> {
        let by_interface = self.by_interface.iter().filter(|_| mode == GuardMode::Enforce);
        let held = by_interface.flat_map(|(interface, detector)| {
            detector.rules.iter().map(move |rule| (interface, rule))
        });
        let rules = held.map(|(interface, rule)| Rule {
            holder: Holder::guard().clone(),
            interfaces: AnyOf::from(interface.clone()),
            ..rule.measure.rule(rule.name.clone())
        });
        rules.map(Arc::new).collect()
    }
}

fn detector_of<'a>(
    by_interface: &'a mut BTreeMap<DeviceName, Detector>,
    name: &DeviceName,
) -> &'a mut Detector {
    by_interface.entry(name.clone()).or_insert_with(|| Detector::new(name.clone()))
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
