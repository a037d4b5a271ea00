//! Turns the events of one interface's guard into rules and into the records of its attacks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};
use xdpd_guard::{Event, Evidence, Measure, MeasureId, Remedy, Volume, Watch};
use xdpd_lists::Prefix;
use xdpd_policy::text::AnyOf;
use xdpd_policy::{DeviceName, Holder, Name, Networks, Protection, Rule};

use super::attack::Attack;

/// How long a stored rule without a typed measure stays. That is time enough to judge its trickle,
/// and to take new measures if the flood is real.
const TAKEOVER_TIME: Duration = Duration::from_secs(3);
/// A link is full from this share of its capacity on.
const FULL_LINK: f64 = 0.9;

pub struct Guarded {
    name: DeviceName,
    pub watch: Watch,
    /// The attacks that are going on, and those that have ended since the journal last saw them.
    pub attacks: Vec<Attack>,
    /// All that arrives, in bits a second on the wire.
    pub link_bits: f64,
    names: BTreeMap<MeasureId, Name>,
    /// Whether the rules may differ from what [`Self::rules`] last returned.
    pub has_changed: bool,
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
            link_bits: 0.0,
            names: BTreeMap::new(),
            has_changed: true,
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
            self.has_changed = true;
        }
        self.watch.expect_trickle(!self.untested.is_empty());
        for attack in self.attacks.iter_mut().filter(|attack| attack.destination.is_empty()) {
            attack.is_over |= self.untested.is_empty();
        }
    }

    pub fn measures_by_name(&self) -> HashMap<&Name, MeasureId> {
        self.names.iter().map(|(&id, name)| (name, id)).collect()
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
            (*name, self.has_changed) = (new, true);
        }
    }

    /// The rules for the destinations whose mode is `enforce`.
    pub fn rules(&self, networks: &Networks) -> impl Iterator<Item = Arc<Rule>> {
        let enforced = self
            .watch
            .measures()
            .filter(|&(_, destination, _)| networks.protection(destination).enforces());
        let own = enforced
            .filter_map(|(id, _, measure)| Some(measure.rule(self.names.get(&id)?.clone())));
        own.chain(self.untested.iter().filter(|_| networks.outside().enforces()).cloned()).map(
            |rule| {
                Arc::new(Rule {
                    holder: Holder::guard().clone(),
                    interfaces: AnyOf::from(self.name.clone()),
                    ..rule
                })
            },
        )
    }

    /// Ends every attack at once.
    pub fn stand_down(&mut self) {
        self.watch.stand_down();
        std::mem::take(&mut self.names).values().for_each(|name| self.note_lifted(name));
        self.untested.clear();
        self.attacks.iter_mut().for_each(Attack::end);
    }

    /// Notes what the link carries. Its being full is noted in each attack that has nothing else to say.
    pub fn note_link(&mut self, bits_per_second: f64, capacity: Option<u64>) {
        self.link_bits += (bits_per_second - self.link_bits) / 5.0;
        if capacity.is_some_and(|capacity| self.link_bits >= FULL_LINK * capacity as f64) {
            let flooded = self
                .attacks
                .iter_mut()
                .filter(|attack| attack.rate.packets() > 0.0 && attack.note.is_empty());
            flooded.for_each(|attack| {
                attack.note =
                    "the link is full, so real packets may be lost before they arrive".into()
            });
        }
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
        networks: &Networks,
        new_name: &mut impl FnMut() -> Name,
    ) {
        self.attacks.iter_mut().for_each(|attack| attack.rate = Volume::default());
        let running = self.attacks.iter().enumerate().filter(|(_, attack)| !attack.is_over);
        let mut positions: HashMap<_, _> =
            running.filter_map(|(position, attack)| Some((attack.address()?, position))).collect();
        for event in events {
            let (destination, protection) =
                (event.destination(), networks.protection(event.destination()));
            let attack = positions.get(&destination).map(|&position| &mut self.attacks[position]);
            match (event, attack) {
                (Event::AttackStarted { .. }, _) => {
                    positions.insert(destination, self.begin(destination, protection));
                }
                (Event::MeasureTaken { id, measure, .. }, attack) => {
                    let name = self.names.entry(id).or_insert_with(&mut *new_name);
                    attack
                        .filter(|_| measure.remedy != Remedy::Probe)
                        .into_iter()
                        .for_each(|attack| attack.note_rule(name, &measure));
                    self.has_changed = true;
                }
                (Event::MeasureLifted { id, .. }, _) => {
                    self.names.remove(&id).into_iter().for_each(|name| self.note_lifted(&name));
                    self.has_changed = true;
                }
                (Event::Flooded { volume, rate, stopped, .. }, Some(attack)) => {
                    attack.note_traffic(volume, rate, protection);
                    for (id, volume) in stopped {
                        if let Some(rule) =
                            self.names.get(&id).and_then(|name| attack.active_rule(name))
                        {
                            rule.packets += volume.dropped_packets;
                            rule.bytes += volume.dropped_bytes;
                        }
                    }
                }
                (Event::OverLimit { .. }, Some(attack)) if attack.evidence.is_empty() => {
                    attack.evidence.insert(Evidence::Overload);
                    attack.note = "a rate limit of the policy drops this traffic".into();
                }
                (Event::Unstopped { reason, .. }, Some(attack)) if attack.note != reason => {
                    if attack.note.is_empty() {
                        warn!(
                            "guard: at {destination} on {}, {reason}; see `xdpctl traffic`",
                            self.name
                        );
                    }
                    attack.note = reason.into();
                }
                (Event::AttackEnded { .. }, Some(attack)) => {
                    attack.end();
                    positions.remove(&destination);
                }
                _ => {}
            }
        }
    }

    /// Returns the attack's position. One that was stored without a destination goes on as this one.
    fn begin(&mut self, destination: Prefix, protection: &Protection) -> usize {
        if let Some(position) =
            self.attacks.iter().position(|attack| !attack.is_over && attack.destination.is_empty())
        {
            self.attacks[position].destination = destination.to_string();
            return position;
        }
        self.attacks.push(Attack::begin(self.name.clone(), destination, protection));
        self.attacks.len() - 1
    }
}
