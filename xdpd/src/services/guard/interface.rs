//! Turns the events of one interface's guard into rules and into the records of its attacks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};
use xdpd_guard::{Event, Measure, MeasureId, Remedy, Watch};
use xdpd_lists::Prefix;
use xdpd_policy::text::AnyOf;
use xdpd_policy::{DeviceName, Holder, Name, Rule, Time};

use super::attack::Attack;

/// How long a stored rule without a typed measure stays. That is time enough to judge its trickle,
/// and to take new measures if the flood is real.
const TAKEOVER_TIME: Duration = Duration::from_secs(3);

pub struct Guarded {
    name: DeviceName,
    pub watch: Watch,
    /// The attacks that are going on, and those that have ended since the journal last saw them.
    pub attacks: Vec<Attack>,
    names: BTreeMap<MeasureId, Name>,
    /// Stored rules that were made without evidence, and since when they are being tested.
    untested: Vec<Rule>,
    testing_since: Option<Instant>,
}

impl Guarded {
    pub fn new(name: DeviceName) -> Self {
        Self {
            name,
            watch: Watch::default(),
            attacks: Vec::new(),
            names: BTreeMap::new(),
            untested: Vec::new(),
            testing_since: None,
        }
    }

    /// Takes up an attack that an earlier daemon has left open.
    pub fn resume_attack(&mut self, attack: Attack, now: u64) {
        if let Some(destination) = attack.address() {
            self.watch.resume_attack(destination, now);
        }
        self.attacks.push(attack);
    }

    /// Takes up a stored rule, after its attack.
    pub fn resume_rule(&mut self, rule: &Rule, now: u64) {
        let mut attacks = self.attacks.iter_mut();
        let stored = attacks.find_map(|attack| {
            Some((attack.address()?, attack.active_rule(&rule.name)?.typed.clone()?))
        });
        match stored {
            Some((destination, measure)) => {
                let measure =
                    Measure { signature: rule.matches.iter().cloned().collect(), ..measure };
                self.names.insert(self.watch.resume(destination, measure, now), rule.name.clone());
            }
            None => self.untested.push(Rule { trickle: rule.restricts(), ..rule.clone() }),
        }
    }

    /// Lifts the untested rules once the guard has had its look at their trickle.
    pub fn test_stored_rules(&mut self) {
        if !self.untested.is_empty()
            && self.testing_since.get_or_insert_with(Instant::now).elapsed() > TAKEOVER_TIME
        {
            std::mem::take(&mut self.untested)
                .into_iter()
                .for_each(|rule| self.note_lifted(&rule.name));
        }
        self.watch.expect_trickle(!self.untested.is_empty());
        for attack in self.attacks.iter_mut().filter(|attack| attack.destination.is_empty()) {
            attack.is_over |= self.untested.is_empty();
        }
    }

    pub fn measure_named(&self, name: &Name) -> Option<MeasureId> {
        self.names.iter().find(|(_, own)| *own == name).map(|(&id, _)| id)
    }

    pub fn rule_names(&self) -> impl Iterator<Item = &Name> {
        self.names.values().chain(self.untested.iter().map(|rule| &rule.name))
    }

    /// Renames the rules for which there is a new name.
    pub fn rename(&mut self, mut new_name: impl FnMut(&Name) -> Option<Name>) {
        for name in self.names.values_mut() {
            let Some(new) = new_name(name) else { continue };
            if let Some(logged) =
                self.attacks.iter_mut().find_map(|attack| attack.active_rule(name))
            {
                logged.name = new.clone();
            }
            *name = new;
        }
    }

    pub fn rules(&self) -> impl Iterator<Item = Arc<Rule>> {
        let own = self
            .watch
            .measures()
            .filter_map(|(id, measure)| Some(measure.rule(self.names.get(&id)?.clone())));
        own.chain(self.untested.iter().cloned()).map(|rule| {
            Arc::new(Rule {
                holder: Holder::guard().clone(),
                interfaces: AnyOf::from(self.name.clone()),
                ..rule
            })
        })
    }

    /// Ends every attack at once.
    pub fn stand_down(&mut self) {
        let events = self.watch.stand_down();
        self.apply(events, false, &mut || Name::of_guard(0));
        self.untested.clear();
        self.attacks.iter_mut().for_each(Attack::end);
    }

    fn attack_on(&mut self, destination: Prefix) -> Option<&mut Attack> {
        self.attacks
            .iter_mut()
            .find(|attack| !attack.is_over && attack.address() == Some(destination))
    }

    fn note_lifted(&mut self, name: &Name) {
        if let Some(rule) = self.attacks.iter_mut().find_map(|attack| attack.active_rule(name)) {
            info!("guard: {name} on {} is lifted", self.name);
            rule.is_active = false;
        }
    }

    /// `new_name` returns an unused rule name.
    pub fn apply(
        &mut self,
        events: Vec<Event>,
        enforces: bool,
        new_name: &mut impl FnMut() -> Name,
    ) {
        for event in events {
            match event {
                Event::AttackStarted { destination } => {
                    // An attack that was stored without a destination goes on as this one.
                    match self
                        .attacks
                        .iter_mut()
                        .find(|attack| !attack.is_over && attack.destination.is_empty())
                    {
                        Some(attack) => attack.destination = destination.to_string(),
                        None => self.attacks.push(Attack::begin(
                            self.name.clone(),
                            destination,
                            enforces,
                        )),
                    }
                }
                Event::MeasureTaken { destination, id, measure } => {
                    let name = self.names.entry(id).or_insert_with(&mut *new_name).clone();
                    if let Some(attack) =
                        self.attack_on(destination).filter(|_| measure.remedy != Remedy::Probe)
                    {
                        attack.note_rule(&name, &measure);
                    }
                }
                Event::MeasureLifted { id, .. } => {
                    self.names.remove(&id).into_iter().for_each(|name| self.note_lifted(&name));
                }
                Event::Flooded { destination, volume, rate, stopped } => {
                    let named = stopped
                        .into_iter()
                        .filter_map(|(id, volume)| Some((self.names.get(&id)?.clone(), volume)));
                    let named: Vec<_> = named.collect();
                    let Some(attack) = self.attack_on(destination) else { continue };
                    (attack.last_seen_at, attack.volume) = (Time::now(), attack.volume + volume);
                    attack.is_enforced |= enforces;
                    attack.peak_packets = attack.peak_packets.max(rate.packets());
                    attack.peak_bits = attack.peak_bits.max(8.0 * rate.bytes());
                    for (name, volume) in named {
                        if let Some(rule) = attack.active_rule(&name) {
                            rule.packets += volume.dropped_packets;
                            rule.bytes += volume.dropped_bytes;
                        }
                    }
                }
                Event::Unstopped { destination, reason } => {
                    let interface = self.name.clone();
                    if let Some(attack) =
                        self.attack_on(destination).filter(|attack| attack.note != reason)
                    {
                        if attack.note.is_empty() {
                            warn!(
                                "guard: at {destination} on {interface}, {reason}; see `xdpctl traffic`"
                            );
                        }
                        attack.note = reason.into();
                    }
                }
                Event::AttackEnded { destination } => {
                    self.attack_on(destination).into_iter().for_each(Attack::end)
                }
            }
        }
    }
}
