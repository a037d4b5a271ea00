//! One step of the guard: judge the samples, test the measures in force, and take new ones.

mod floods;
mod overloads;
mod probes;
mod upkeep;

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::Threshold;

use crate::SECOND;
use crate::evidence::{Host, Judged, ServiceKey, ServiceRecord, Services, Vector};
use crate::measures::{Measure, Remedy, Shedding};
use crate::packets::Volume;
use crate::watch::destination::{Destination, Held};
use crate::watch::events::{DestinationStatus, Event, MeasureId, Observations};
use crate::watch::history::History;
use crate::watch::overload::Losses;
use crate::watch::review;

/// The steps that evidence is weighed over.
const WINDOW: usize = 2;
/// The most rules on one interface.
const MAX_MEASURES: usize = 48;
/// An attack goes on while its flood is this share of the threshold. That is less than it takes to
/// start one, so that the rules do not flap.
const STILL_FLOODING: f64 = 0.25;
/// Any other vector is worth a rule at this share of the flood, or of the threshold.
const MIN_VECTOR: f64 = 0.003;
/// How long a probe may wait for enough verdicts.
const PROBE_TIME: u64 = 3 * SECOND;

/// The guard of one interface.
#[derive(Default)]
pub struct Watch {
    history: History,
    services: Services,
    destinations: BTreeMap<Prefix, Destination>,
    losses: Losses,
    /// Until when each DNS server gets no further probe.
    probed_until: BTreeMap<ServiceKey, u64>,
    /// When there was first evidence against each service that has no measure yet.
    suspected_since: BTreeMap<ServiceKey, u64>,
    /// Whether NAT could lead a port somewhere in the last step.
    could_redirect: bool,
    /// The services that learn no new clients for now.
    closed: Vec<ServiceKey>,
    started_at: Option<u64>,
    last_id: u64,
    /// Whether rules that the guard did not make are trickling. See [`Self::expect_trickle`].
    expects_trickle: bool,
    events: Vec<Event>,
}

impl Watch {
    /// Takes up a measure that an earlier daemon has left in force. Its hold starts anew.
    pub fn resume(&mut self, destination: Prefix, measure: Measure, now: u64) -> MeasureId {
        let mut held = self.new_held(measure, now);
        if let Remedy::Shed(rate) = held.measure.remedy
            && held.measure.vector != Vector::Everything
        {
            held.shedding = Some(Shedding::new(rate.units_per_seconds().0 as f64, 0.0, now));
        }
        let id = held.id;
        self.resume_attack(destination, now);
        self.destination(destination).hold(held, true, &mut Vec::new());
        id
    }

    pub fn resume_attack(&mut self, destination: Prefix, now: u64) {
        self.destination(destination).flooded_at = Some(now);
    }

    /// While this is on, a trickled packet that no measure matches stands for the whole flood that
    /// its rule stops. The guard can then replace such a rule without letting the flood through.
    pub fn expect_trickle(&mut self, is_on: bool) {
        self.expects_trickle = is_on;
    }

    /// The measures in force, in the order of their rules.
    pub fn measures(&self) -> impl Iterator<Item = (MeasureId, &Measure)> {
        self.destinations
            .values()
            .flat_map(|destination| &destination.held)
            .map(|held| (held.id, &held.measure))
    }

    pub fn services(&self) -> impl Iterator<Item = (&ServiceKey, &ServiceRecord)> {
        self.services.iter()
    }

    /// How many real requests are kept.
    pub fn examples(&self) -> usize {
        self.services.examples()
    }

    /// The traffic per second outside established exchanges: passed, and stopped by the guard.
    pub fn rate(&self) -> Volume {
        self.history.rates(5).into_values().sum()
    }

    pub fn destinations(&self, threshold: &Threshold) -> Vec<DestinationStatus> {
        let mut rates = self.history.rates(5);
        rates.retain(|&address, rate| rate.load(threshold) >= 1.0 || self.is_attacked(address));
        for &address in self.destinations.keys().filter(|&&address| self.is_attacked(address)) {
            rates.entry(address).or_default();
        }
        let status = |(address, rate)| DestinationStatus {
            address,
            is_attacked: self.is_attacked(address),
            rate,
        };
        rates.into_iter().map(status).collect()
    }

    /// Ends every attack at once.
    pub fn stand_down(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        std::mem::take(&mut self.destinations)
            .values_mut()
            .for_each(|destination| destination.end(&mut events));
        events
    }

    pub fn step<H: Host, M: Memory>(
        &mut self,
        now: u64,
        mut seen: Observations<'_, H, M>,
    ) -> Vec<Event> {
        self.started_at.get_or_insert(now);
        if self.expects_trickle {
            for (sample, _) in seen.samples.iter_mut().filter(|(sample, _)| sample.is_trickled) {
                if !self.measures().any(|(_, measure)| measure.signature.accepts(sample)) {
                    (sample.weight, sample.is_trickled) = (256.0 * sample.weight, false);
                }
            }
        }
        self.history.add(&seen, now);
        self.judge(&seen, now);
        let is_calm = |address| {
            self.destinations.get(&address).is_none_or(|attacked| attacked.flooded_at.is_none())
        };
        self.services.step(seen.memory, seen.seconds, is_calm, now);

        // The history is lent to the findings, while the measures change.
        let (history, services) =
            (std::mem::take(&mut self.history), std::mem::take(&mut self.services));
        let mut context = Context {
            history: &history,
            services: &services,
            seen: &seen,
            now,
            suspects: Vec::new(),
        };
        self.find_floods(&mut context);
        self.find_overloads(&mut context);
        self.probe_dns_servers(&context);
        self.follow_nat(&context);
        self.maintain(&context);
        self.set_learning(&context);
        (self.history, self.services) = (history, services);
        std::mem::take(&mut self.events)
    }

    fn is_attacked(&self, address: Prefix) -> bool {
        self.destinations.get(&address).is_some_and(|destination| destination.flooded_at.is_some())
    }

    fn destination(&mut self, address: Prefix) -> &mut Destination {
        self.destinations.entry(address).or_insert_with(|| Destination::new(address))
    }

    fn new_held(&mut self, measure: Measure, now: u64) -> Held {
        self.last_id += 1;
        Held::new(MeasureId(self.last_id), measure, self.history.number, now)
    }

    fn take<H, M>(
        &mut self,
        context: &Context<'_, H, M>,
        address: Prefix,
        measure: Measure,
    ) -> Option<&mut Held> {
        let is_probe = measure.remedy == Remedy::Probe;
        let held =
            Held { written_in: context.history.number, ..self.new_held(measure, context.now) };
        let has_room = self.measures().count() < MAX_MEASURES;
        let destination =
            self.destinations.entry(address).or_insert_with(|| Destination::new(address));
        if !is_probe {
            destination.note_flood(context.now, &mut self.events);
        }
        let held = destination.hold(held, has_room, &mut self.events);
        if held.is_none() && !is_probe {
            self.events.push(Event::Unstopped {
                destination: address,
                reason: "all its rules are in use, so some of the flood passes",
            });
        }
        held
    }

    /// Gives verdicts to the samples that have waited, and learns from them.
    fn judge<H: Host, M: Memory>(&mut self, seen: &Observations<'_, H, M>, now: u64) {
        let threshold = seen.settings.threshold();
        while let Some(step) = self.history.next_to_judge(now) {
            let is_attacked = |address| {
                self.destinations.get(&address).is_some_and(|own| own.flooded_at.is_some())
            };
            for judged in &mut step.passed {
                *judged = Judged::of(seen.memory, judged.sample, now);
            }
            let untaken = step.passed.iter().filter(|judged| !judged.is_taken());
            let untaken =
                untaken.fold(Volume::default(), |sum, judged| sum.and(&judged.sample, false));
            let is_calm =
                step.stopped.is_empty() && (untaken / step.seconds).load(&threshold) < 0.9;
            for judged in &mut step.passed {
                self.services.sort(judged, seen.host, is_calm, now);
                self.services.count(&judged.sample);
            }
            step.stopped.iter().for_each(|(_, sample)| self.services.count(sample));
            let at_services =
                step.passed.iter().filter(|judged| matches!(judged.vector, Vector::Service { .. }));
            for (key, group) in
                at_services.into_group_map_by(|judged| ServiceKey::of(&judged.sample))
            {
                if let Some(key) = key {
                    let is_calm = !is_attacked(key.address) && !self.losses.is_losing(&key);
                    self.services.learn(key, &group, step.seconds, is_calm, now);
                }
            }
            for destination in self.destinations.values_mut() {
                review::review(destination, step, seen, &self.services, now, &mut self.events);
            }
        }
    }
}

/// What the parts of one step share.
struct Context<'a, H, M> {
    history: &'a History,
    services: &'a Services,
    seen: &'a Observations<'a, H, M>,
    now: u64,
    /// The services with signs of a flood that may not be enough for a measure yet.
    suspects: Vec<ServiceKey>,
}
