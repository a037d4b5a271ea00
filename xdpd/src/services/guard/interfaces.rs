//! The guards of all interfaces, and one step of their work.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use xdpd_abi::sampling::Sampled;
use xdpd_dataplane::{Sources, monotonic_nanoseconds};
use xdpd_guard::{Observations, Sample, Volume};
use xdpd_lists::Prefix;
use xdpd_policy::{DeviceName, Name, Networks, Rule};

use super::attack::Attack;
use super::host_facts::HostFacts;
use super::interface::Guarded;
use super::journal::Journal;
use super::records::Records;
use crate::engine::{Handle, Snapshot};
use crate::services::sampling::Batch;

/// From this share of the threshold on, the sockets are looked at in every step.
const ALERT: f64 = 0.25;
/// What Ethernet adds to each frame on the wire: its checksum, the preamble and the gap.
const WIRE_OVERHEAD: f64 = 24.0;

pub struct Interfaces {
    pub by_name: BTreeMap<DeviceName, Guarded>,
    pub journal: Journal,
    pub networks: Arc<Networks>,
    /// The rules that the engine should have. `None` if they have to be put together again.
    rules: Option<Arc<[Arc<Rule>]>>,
    /// Why the engine has refused the guard's rules.
    pub refusal: Option<String>,
    /// Why the host cannot be read.
    pub host_problem: Option<String>,
}

/// A sample of an attack's flood.
pub struct FloodSample<'a> {
    interface: DeviceName,
    victim: Prefix,
    sample: Sample,
    record: &'a Sampled,
}

impl Interfaces {
    /// Resumes the attacks and the rules that an earlier daemon has stored. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let (journal, now, snapshot) =
            (Journal::open(engine), monotonic_nanoseconds(), engine.snapshot());
        let (mut by_name, stored) = (BTreeMap::new(), &snapshot.state.layers.guard);
        for mut attack in journal.attacks.values().filter(|attack| !attack.is_over).cloned() {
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
        let networks = Networks::of(&snapshot.policy.guard, &snapshot.state.layers.sets).into();
        Self { by_name, journal, networks, rules: None, refusal: None, host_problem: None }
    }

    pub fn set_networks(&mut self, Snapshot { policy, state, .. }: &Snapshot) {
        (self.networks, self.rules) =
            (Networks::of(&policy.guard, &state.layers.sets).into(), None);
    }

    /// Follows a change of the policy or of its sets.
    pub fn follow(&mut self, old: &Snapshot, new: &Snapshot) {
        let (settings, sets) = (&new.policy.guard, &new.state.layers.sets);
        let has_changed = |name: &Name| {
            old.state
                .layers
                .sets
                .get(name)
                .zip(sets.get(name))
                .is_none_or(|(old, new)| !old.is_same(new))
        };
        let mut in_networks = settings.networks().values().flat_map(|network| network.sets());
        if *settings != old.policy.guard || in_networks.any(has_changed) {
            self.set_networks(new);
        }
        if !Arc::ptr_eq(&old.policy, &new.policy)
            && self.by_name.values().any(|own| own.rule_names().next().is_some())
        {
            // Rename any guard rule whose name an operator's new rule has taken.
            let others: HashSet<_> = new.policy.rules[new.policy.guard_rules()..]
                .iter()
                .map(|rule| &rule.name)
                .collect();
            let mut new_name = self.namer(new);
            self.by_name
                .values_mut()
                .for_each(|own| own.rename(|name| others.contains(name).then(&mut new_name)));
        }
    }

    /// Returns the samples that belong to a flood. Blocks.
    pub fn step<'a>(
        &mut self,
        batch: &'a Batch,
        snapshot: &Snapshot,
        facts: &mut HostFacts,
        memory: &Sources,
    ) -> Vec<FloodSample<'a>> {
        let samples = batch
            .records()
            .map(|(record, weight)| (Sample::new(record, weight.into()), record))
            .collect_vec();
        facts.refresh(self.is_alert(&samples, batch.seconds, facts));
        self.host_problem.clone_from(&facts.problem);
        let Snapshot { policy, state, view, .. } = snapshot;
        let (networks, now) = (self.networks.clone(), monotonic_nanoseconds());
        let mut by_interface =
            samples.into_iter().into_group_map_by(|(sample, _)| sample.interface);
        let (mut new_name, mut floods) = (self.namer(snapshot), Vec::new());
        for (name, slot) in &facts.setup.slots {
            let (own, mut samples) =
                (guarded(&mut self.by_name, name), by_interface.remove(slot).unwrap_or_default());
            let on_the_wire: f64 = samples
                .iter()
                .map(|(sample, _)| sample.bytes() + WIRE_OVERHEAD * sample.weight)
                .sum();
            own.note_link(
                8.0 * on_the_wire / batch.seconds,
                facts.setup.capacities.get(name).copied(),
            );
            samples.retain(|(sample, _)| !facts.setup.excludes(sample, &state.layers.sets));
            let (by_name, slots) = (
                own.measures_by_name(),
                view.placement.rule_slots.iter().zip(&policy.rules[..policy.guard_rules()]),
            );
            let measures: HashMap<_, _> =
                slots.filter_map(|(&slot, rule)| Some((slot, *by_name.get(&rule.name)?))).collect();
            let with_measure = |sample: Sample| {
                (sample, sample.rule.and_then(|slot| measures.get(&slot).copied()))
            };
            let seen = Observations {
                samples: samples.iter().map(|&(sample, _)| with_measure(sample)).collect(),
                seconds: batch.seconds,
                counts: batch.counts,
                host: &*facts,
                memory,
                networks: &networks,
                hold: policy.guard.hold_time(),
            };
            own.test_stored_rules();
            let events = own.watch.step(now, seen);
            own.apply(events, &networks, &mut new_name);
            floods.extend(samples.into_iter().filter_map(|(sample, record)| {
                let victim = own.watch.victim_of(&with_measure(sample), &networks, memory, now)?;
                Some(FloodSample { interface: name.clone(), victim, sample, record })
            }));
        }
        floods
    }

    /// Only this host's own addresses need the sockets.
    fn is_alert(&self, samples: &[(Sample, &Sampled)], seconds: f64, facts: &HostFacts) -> bool {
        let load = |sample: &Sample| {
            let address = sample
                .dst()
                .filter(|&address| sample.is_unsolicited() && facts.setup.is_own(address))?;
            Some(
                (Volume::of(&[sample]) / seconds)
                    .load(&self.networks.protection(address).threshold),
            )
        };
        let mut measures = self.by_name.values().flat_map(|own| own.watch.measures());
        measures.any(|(_, destination, _)| facts.setup.is_own(destination))
            || samples.iter().filter_map(|(sample, _)| load(sample)).sum::<f64>() >= ALERT
    }

    /// Returns a generator of rule names. It reuses low numbers, to limit the Prometheus series.
    fn namer<'a>(&self, snapshot: &'a Snapshot) -> impl FnMut() -> Name + use<'a> {
        let held: HashSet<_> =
            self.by_name.values().flat_map(Guarded::rule_names).cloned().collect();
        let mut numbers = 1u32..;
        move || {
            let mut names = numbers.by_ref().map(Name::of_guard);
            let is_free =
                |name: &Name| !held.contains(name) && snapshot.policy.rule_position(name).is_none();
            names.find(is_free).unwrap_or_else(|| Name::of_guard(0))
        }
    }

    /// Ends the attacks on interfaces that are no longer watched, and updates the journal and the
    /// attacks' records.
    pub fn record(
        &mut self,
        settings: &xdpd_policy::Guard,
        is_watched: impl Fn(&DeviceName) -> bool,
        (records, floods): (&Records, Vec<FloodSample<'_>>),
    ) {
        for (_, own) in self.by_name.iter_mut().filter(|(name, _)| !is_watched(name)) {
            own.stand_down();
            self.rules = None;
        }
        self.journal.record(self.by_name.values_mut().flat_map(|own| &mut own.attacks), settings);
        let mut floods = floods
            .into_iter()
            .map(|flood| ((flood.interface, flood.victim), (flood.sample, flood.record)))
            .into_group_map();
        self.by_name.retain(|name, own| {
            for attack in &own.attacks {
                let flood =
                    attack.address().and_then(|victim| floods.remove(&(name.clone(), victim)));
                records.note(attack, &flood.unwrap_or_default());
            }
            own.attacks.retain(|attack| !attack.is_over);
            is_watched(name)
        });
    }

    /// All the attacks in the log by id, the running ones as they are now.
    pub fn logged(&self) -> BTreeMap<u64, &Attack> {
        let running = self.by_name.values().flat_map(|own| &own.attacks);
        self.journal.attacks.values().chain(running).map(|attack| (attack.id, attack)).collect()
    }

    pub fn rules(&mut self) -> Arc<[Arc<Rule>]> {
        for own in self.by_name.values_mut() {
            self.rules.take_if(|_| own.has_changed);
            own.has_changed = false;
        }
        let all = || self.by_name.values().flat_map(|own| own.rules(&self.networks)).collect();
        self.rules.get_or_insert_with(all).clone()
    }
}

fn guarded<'a>(
    by_name: &'a mut BTreeMap<DeviceName, Guarded>,
    name: &DeviceName,
) -> &'a mut Guarded {
    by_name.entry(name.clone()).or_insert_with(|| Guarded::new(name.clone()))
}
