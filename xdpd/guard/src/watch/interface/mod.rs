//! One step of the guard: judge the samples, test the measures in force, and take new ones.

mod floods;
mod overloads;
mod probes;
mod upkeep;

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::inspection::State;
use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::{Networks, Threshold};

use crate::SECOND;
use crate::evidence::{Host, Judged, MIN_SAMPLES, ServiceKey, Services, Vector, look_up_source};
use crate::measures::{Measure, Remedy, Shedding, for_suitable_addresses};
use crate::packets::{Sample, Volume};
use crate::watch::destination::{Destination, Destinations, Held};
use crate::watch::events::{DestinationStatus, Event, MeasureId, Observations};
use crate::watch::history::{ByAddress, History, is_limited};
use crate::watch::overload::Losses;
use crate::watch::review;

/// The steps that evidence is weighed over.
const WINDOW: usize = 2;
/// The most rules, and the most attacked destinations, on one interface.
const MAX_MEASURES: usize = 2048;
const MAX_DESTINATIONS: usize = 512;
/// While the addresses that are counted together are flooded, one with this share of the threshold is attacked.
const MIN_VICTIM: f64 = 0.1;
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
    /// Each address's traffic per second.
    rates: ByAddress,
    destinations: Destinations,
    losses: Losses,
    /// Until when each DNS server gets no further probe.
    probed_until: BTreeMap<ServiceKey, u64>,
    /// When there was first evidence against each vector that has no measure yet.
    suspected_since: BTreeMap<(Prefix, Vector), u64>,
    /// The same for the regions that a flood seems to be spread over.
    spread_since: BTreeMap<Prefix, u64>,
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
        self.destinations.get_or_add(destination).hold(held, true, &mut Vec::new());
        id
    }

    pub fn resume_attack(&mut self, destination: Prefix, now: u64) {
        self.destinations.get_or_add(destination).flooded_at = Some(now);
    }

    /// While this is on, a trickled packet that no measure matches stands for the whole flood that
    /// its rule stops. The guard can then replace such a rule without letting the flood through.
    pub fn expect_trickle(&mut self, is_on: bool) {
        self.expects_trickle = is_on;
    }

    /// The measures in force, in the order of their rules, each with its destination. Those for an
    /// address come before those for a prefix around it.
    pub fn measures(&self) -> impl Iterator<Item = (MeasureId, Prefix, &Measure)> {
        let destinations = self.destinations.iter().rev();
        destinations
            .flat_map(|own| own.held.iter().map(|held| (held.id, own.address, &held.measure)))
    }

    pub fn services(&self) -> &Services {
        &self.services
    }

    /// Each address's traffic per second outside established exchanges, passed and stopped.
    pub fn rates(&self) -> impl Iterator<Item = (Prefix, Volume)> {
        self.rates.0.iter().map(|(&address, rate)| (address, rate.volume))
    }

    pub fn destinations(&self, networks: &Networks) -> Vec<DestinationStatus> {
        let attacked =
            self.destinations.iter().filter(|own| own.is_attacked()).map(|own| own.address);
        let busy = self.rates.0.iter().filter(|&(&address, rate)| {
            rate.samples as usize >= MIN_SAMPLES
                && rate.volume.load(&networks.protection(address).threshold) >= 1.0
        });
        let status = |address| DestinationStatus {
            address,
            is_attacked: self.destinations.is_attacked(address),
            rate: self.rates.at(address),
        };
        attacked.merge(busy.map(|(&address, _)| address)).dedup().map(status).collect()
    }

    /// The attacked destination whose flood a sample is part of, or in report mode seems to be.
    pub fn victim_of(
        &self,
        (sample, stopped_by): &(Sample, Option<MeasureId>),
        networks: &Networks,
        memory: &impl Memory,
        now: u64,
    ) -> Option<Prefix> {
        let is_part_of = |own: &&Destination| match *stopped_by {
            Some(id) => own.held.iter().any(|held| held.id == id),
            None if sample.outcome.is_stopped() => is_limited(sample),
            None if networks.protection(own.address).enforces() => false,
            None => {
                let sample = Sample { is_known: look_up_source(memory, sample, now), ..*sample };
                own.held.iter().any(|held| held.measure.signature.accepts(&sample))
            }
        };
        let mut attacked = self.destinations.around(sample.dst()?).filter(|own| own.is_attacked());
        attacked.find(is_part_of).map(|own| own.address)
    }

    /// Forgets every attack and its measures.
    pub fn stand_down(&mut self) {
        self.destinations = Destinations::default();
    }

    pub fn step<H: Host, M: Memory>(
        &mut self,
        now: u64,
        mut seen: Observations<'_, H, M>,
    ) -> Vec<Event> {
        self.started_at.get_or_insert(now);
        if self.expects_trickle {
            for (sample, _) in seen.samples.iter_mut().filter(|(sample, _)| sample.is_trickled) {
                if !self.measures().any(|(.., measure)| measure.signature.accepts(sample)) {
                    (sample.weight, sample.is_trickled) = (256.0 * sample.weight, false);
                }
            }
        }
        let established =
            seen.samples.iter().filter(|(sample, _)| sample.state == State::Established);
        for address in established.filter_map(|(sample, _)| sample.dst()) {
            self.services.paths.note_answer(address, now);
        }
        self.history.add(&seen, now);
        self.rates = self.history.rates();
        self.judge(&seen, now);
        self.services.step(
            seen.memory,
            seen.seconds,
            |address| self.destinations.is_calm(address),
            now,
        );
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

    fn new_held(&mut self, measure: Measure, now: u64) -> Held {
        self.last_id += 1;
        Held::new(MeasureId(self.last_id), measure, self.history.number, now)
    }

    fn has_room_for(&self, destination: Prefix) -> bool {
        self.destinations.get(destination).is_some()
            || self.destinations.iter().len() < MAX_DESTINATIONS
    }

    fn take<H, M>(
        &mut self,
        context: &Context<'_, H, M>,
        address: Prefix,
        measure: Measure,
    ) -> Option<&mut Held> {
        let is_probe = measure.remedy == Remedy::Probe;
        let measure = for_suitable_addresses(
            &measure,
            address,
            context.seen.networks,
            context.services,
            context.now,
        )?;
        let held =
            Held { written_in: context.history.number, ..self.new_held(measure, context.now) };
        let has_room =
            self.destinations.iter().map(|own| own.held.len()).sum::<usize>() < MAX_MEASURES;
        self.has_room_for(address).then_some(())?;
        let destination = self.destinations.get_or_add(address);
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
        while let Some(step) = self.history.next_to_judge(now) {
            for judged in &mut step.passed {
                *judged = Judged::of(seen.memory, judged.sample, now);
            }
            // This host's addresses are calm or flooded together, and any other by itself.
            let is_own =
                |sample: &Sample| sample.dst().is_some_and(|address| seen.host.is_own(address));
            let untaken =
                step.passed.iter().filter(|judged| !judged.is_taken() && is_own(&judged.sample));
            let load_of = |sample: &Sample| {
                let threshold = &seen.networks.protection(sample.dst()?).threshold;
                Some((Volume::of(&[sample]) / step.seconds).load(threshold))
            };
            let is_host_calm = !step.stopped.iter().any(|(_, sample)| is_own(sample))
                && untaken.filter_map(|judged| load_of(&judged.sample)).sum::<f64>() < 0.9;
            for judged in &mut step.passed {
                let is_calm = match is_own(&judged.sample) {
                    true => is_host_calm,
                    false => judged
                        .sample
                        .dst()
                        .is_some_and(|address| self.destinations.is_calm(address)),
                };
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
                    let is_calm =
                        self.destinations.is_calm(key.address) && !self.losses.is_losing(&key);
                    self.services.learn(key, &group, step.seconds, is_calm, now);
                }
            }
            for destination in self.destinations.iter_mut() {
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

impl<'a, H: Host, M> Context<'a, H, M> {
    fn threshold(&self, destination: Prefix) -> &'a Threshold {
        &self.seen.networks.protection(destination).threshold
    }

    fn enforces(&self, destination: Prefix) -> bool {
        self.seen.networks.protection(destination).enforces()
    }

    /// Takes each destination's flood, and returns the flood that decides whether it is attacked.
    ///
    /// This host's addresses count together. So do the other addresses of one network while each is
    /// under the threshold, so that a large flood at one of them does not lower the bar for the rest.
    fn counted_together(&self, floods: &BTreeMap<Prefix, Volume>) -> BTreeMap<Prefix, Volume> {
        let group_of = |destination: Prefix, flood: Volume| {
            let (protection, is_own) =
                (self.seen.networks.protection(destination), self.seen.host.is_own(destination));
            let is_small = (MIN_VICTIM / 2.0..1.0).contains(&flood.load(&protection.threshold));
            (is_own || is_small && destination.is_one_address())
                .then_some((is_own, &protection.network))
        };
        let members = floods
            .iter()
            .filter_map(|(&destination, &flood)| Some((group_of(destination, flood)?, flood)));
        let sums = members.into_grouping_map().sum();
        let total = |(&destination, &flood)| {
            (destination, group_of(destination, flood).map_or(flood, |group| sums[&group]))
        };
        floods.iter().map(total).collect()
    }
}
