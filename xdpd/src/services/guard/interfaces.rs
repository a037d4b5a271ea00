//! The guards of all interfaces, and one step of their work.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use xdpd_dataplane::{Sources, monotonic_nanoseconds};
use xdpd_guard::{Observations, Sample, Volume};
use xdpd_policy::{DeviceName, GuardMode, Name, Rule};

use super::host_facts::HostFacts;
use super::interface::Guarded;
use super::journal::Journal;
use crate::engine::{Handle, Snapshot};
use crate::services::sampling::Batch;

/// From this share of the threshold on, the sockets are looked at in every step.
const ALERT: f64 = 0.25;

pub struct Interfaces {
    pub by_name: BTreeMap<DeviceName, Guarded>,
    pub journal: Journal,
    /// Why the engine has refused the guard's rules.
    pub refusal: Option<String>,
    /// Why the host cannot be read.
    pub host_problem: Option<String>,
}

impl Interfaces {
    /// Resumes the attacks and the rules that an earlier daemon has stored. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let (journal, now, snapshot) =
            (Journal::open(engine), monotonic_nanoseconds(), engine.snapshot());
        let (mut by_name, stored) = (BTreeMap::new(), &snapshot.state.layers.guard);
        for mut attack in journal.attacks.iter().filter(|attack| !attack.is_over).cloned() {
            for rule in &mut attack.rules {
                rule.is_active &= stored.iter().any(|own| own.name == rule.name);
            }
            guarded(&mut by_name, &attack.interface.clone()).resume_attack(attack, now);
        }
        for rule in stored.iter() {
            rule.interfaces
                .iter()
                .for_each(|name| guarded(&mut by_name, name).resume_rule(rule, now));
        }
        Self { by_name, journal, refusal: None, host_problem: None }
    }

    /// Blocks.
    pub fn step(
        &mut self,
        batch: &Batch,
        snapshot: &Snapshot,
        facts: &mut HostFacts,
        memory: &Sources,
    ) {
        let (mut samples, sets) = (batch.samples(), &snapshot.state.layers.sets);
        samples.retain(|sample| !facts.setup.excludes(sample, sets));
        facts.refresh(self.is_alert(&samples, batch.seconds, facts));
        self.host_problem.clone_from(&facts.problem);
        let (settings, now) = (&facts.setup.settings, monotonic_nanoseconds());
        let guard_rules = &snapshot.policy.rules[..snapshot.policy.guard_rules()];
        let mut samples = samples.into_iter().into_group_map_by(|sample| sample.interface);
        let mut new_name = self.namer(snapshot);
        for (name, slot) in &facts.setup.slots {
            let own = guarded(&mut self.by_name, name);
            let slots = snapshot.view.placement.rule_slots.iter().zip(guard_rules);
            let measures: HashMap<_, _> = slots
                .filter_map(|(&slot, rule)| Some((slot, own.measure_named(&rule.name)?)))
                .collect();
            let with_measure = |sample: Sample| {
                (sample, sample.rule.and_then(|slot| measures.get(&slot).copied()))
            };
            let samples =
                samples.remove(slot).unwrap_or_default().into_iter().map(with_measure).collect();
            let seen = Observations {
                samples,
                seconds: batch.seconds,
                counts: batch.counts,
                host: &*facts,
                memory,
                settings,
            };
            own.test_stored_rules();
            let events = own.watch.step(now, seen);
            own.apply(events, settings.mode() == GuardMode::Enforce, &mut new_name);
            if own.rule_names().next().is_some() {
                // Rename any guard rule whose name an operator's new rule has taken.
                let others = &snapshot.policy.rules[guard_rules.len()..];
                own.rename(|name| others.iter().any(|rule| rule.name == *name).then(&mut new_name));
            }
        }
        self.keep_only(&snapshot.policy.guard, |name| {
            snapshot.policy.interfaces.contains_key(name)
        });
    }

    fn is_alert(&self, samples: &[Sample], seconds: f64, facts: &HostFacts) -> bool {
        let unsolicited = samples.iter().filter(|sample| sample.is_unsolicited()).collect_vec();
        self.by_name.values().any(|own| own.rule_names().next().is_some())
            || (Volume::of(&unsolicited) / seconds).load(&facts.setup.settings.threshold()) >= ALERT
    }

    /// Returns a generator of rule names. It reuses low numbers, to limit the Prometheus series.
    fn namer<'a>(&self, snapshot: &'a Snapshot) -> impl FnMut() -> Name + use<'a> {
        let held: BTreeSet<_> =
            self.by_name.values().flat_map(Guarded::rule_names).cloned().collect();
        let mut numbers = 1u32..;
        move || {
            let mut names = numbers.by_ref().map(Name::of_guard);
            let is_free =
                |name: &Name| !held.contains(name) && snapshot.policy.rule_position(name).is_none();
            names.find(is_free).unwrap_or_else(|| Name::of_guard(0))
        }
    }

    /// Ends the attacks on interfaces that are no longer watched, and updates the journal.
    pub fn keep_only(
        &mut self,
        settings: &xdpd_policy::Guard,
        is_watched: impl Fn(&DeviceName) -> bool,
    ) {
        self.by_name.retain(|name, own| {
            if !is_watched(name) {
                own.stand_down();
            }
            own.attacks.iter_mut().for_each(|attack| self.journal.record(attack, settings));
            own.attacks.retain(|attack| !attack.is_over);
            is_watched(name)
        });
    }

    pub fn rules(&self, mode: GuardMode) -> Arc<[Arc<Rule>]> {
        self.by_name
            .values()
            .filter(|_| mode == GuardMode::Enforce)
            .flat_map(Guarded::rules)
            .collect()
    }
}

fn guarded<'a>(
    by_name: &'a mut BTreeMap<DeviceName, Guarded>,
    name: &DeviceName,
) -> &'a mut Guarded {
    by_name.entry(name.clone()).or_insert_with(|| Guarded::new(name.clone()))
}
