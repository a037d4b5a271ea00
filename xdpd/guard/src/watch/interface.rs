//! One step of the guard: judge the samples, test the measures in force, and take new ones.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::context::Address;
use xdpd_abi::sources::{Memory, Service, services};
use xdpd_lists::Prefix;
use xdpd_policy::{GuardMode, Threshold};

use super::destination::{Destination, Held};
use super::events::{DestinationStatus, Event, MeasureId, Observations};
use super::history::{self, History, Step};
use super::overload::{self, Losses};
use super::{probe, review};
use crate::SECOND;
use crate::evidence::{
    Evidence, Finding, Host, Judged, KEEPALIVE_TIME, ServiceKey, ServiceRecord, Services, Vector,
};
use crate::measures::{Layer, Measure, Remedy, Shedding, Situation};
use crate::packets::Volume;

/// The steps that evidence is weighed over.
const WINDOW: usize = 2;
/// The most rules on one interface.
const MAX_MEASURES: usize = 48;
/// An attack goes on while its flood is this share of the threshold. That is less than it takes to
/// start one, so that the rules do not flap.
const STILL_FLOODING: f64 = 0.25;
/// While the interface as a whole is flooded, an address with this share of the threshold is attacked.
const MIN_VICTIM: f64 = 0.1;
/// It takes this share of the threshold before a service is first touched.
const MIN_AT_SERVICE: f64 = 0.05;
/// The same for unanswered UDP, in the first seconds of watching.
const MIN_AT_NEW_SERVICE: f64 = 0.5;
/// Any other vector is worth a rule at this share of the flood, or of the threshold.
const MIN_VECTOR: f64 = 0.003;
/// How long a DNS server is left alone after a probe has shown its new clients to be real.
const PROBE_PAUSE: u64 = 30 * SECOND;
/// How long a probe may wait for enough verdicts.
const PROBE_TIME: u64 = 3 * SECOND;
/// The steps that evidence is weighed over while only a trickle shows the flood.
const TRICKLE_WINDOW: usize = 10;

/// The guard of one interface.
#[derive(Default)]
pub struct Watch {
    history: History,
    services: Services,
    destinations: BTreeMap<Prefix, Destination>,
    losses: Losses,
    /// Until when each DNS server gets no further probe.
    probed_until: BTreeMap<ServiceKey, u64>,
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
            held.shedding = Some(Shedding::new(rate.units_per_seconds().0 as f64, now));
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
            let volume: Volume = step.volumes.values().copied().sum();
            let is_calm = (volume / step.seconds).load(&threshold) < STILL_FLOODING;
            for judged in &mut step.passed {
                *judged = Judged::of(seen.memory, judged.sample, now);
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

    /// Whether a measure has dealt with a packet that passed: by letting it through on purpose, or
    /// by having been taken since. In report mode, all that it matches would have been stopped.
    fn is_dealt_with(&self, step: &Step, judged: &Judged, enforces: bool) -> bool {
        let held = judged.sample.dst().and_then(|address| self.destinations.get(&address));
        judged.sample.is_trickled
            || held.iter().flat_map(|destination| &destination.held).any(|held| {
                let lets_through =
                    matches!(held.measure.remedy, Remedy::Limit(_) | Remedy::Cookies);
                (!enforces || lets_through || !held.was_in_force_for(step))
                    && !judged.is_taken()
                    && held.is_against(judged)
                    || lets_through && held.is_against(judged)
            })
    }

    fn find_floods<H: Host, M: Memory>(&mut self, context: &mut Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let (threshold, enforces) =
            (seen.settings.threshold(), seen.settings.mode() == GuardMode::Enforce);
        let steps = context.history.judged().take(if self.expects_trickle {
            TRICKLE_WINDOW
        } else {
            WINDOW
        });
        let volume: Volume = steps.clone().flat_map(|step| step.volumes.values().copied()).sum();
        if (volume / history::seconds_of(steps.clone())).load(&threshold) < STILL_FLOODING {
            return;
        }
        let keeps = |step: &Step, judged: &Judged| !self.is_dealt_with(step, judged, enforces);
        let times = [now - self.started_at.unwrap_or(now), now];
        let findings =
            history::window(steps, keeps, (seen.host, context.services), times).findings();

        let mut floods = BTreeMap::<Prefix, Volume>::new();
        let stopped = self
            .destinations
            .values()
            .flat_map(|own| own.held.iter().map(|held| (own.address, held.flood())));
        for (address, rate) in
            findings.iter().map(|finding| (finding.destination, finding.rate)).chain(stopped)
        {
            let flood = floods.entry(address).or_default();
            *flood = *flood + rate;
        }
        let total: Volume = floods.values().copied().sum();
        let total_load = total.load(&threshold);
        let floor = MIN_VECTOR * total_load.max(1.0);
        for finding in
            findings.iter().sorted_by(|a, b| b.rate.packets().total_cmp(&a.rate.packets()))
        {
            let (address, load) = (finding.destination, finding.rate.load(&threshold));
            if let (Vector::Service { proto, port }, true) =
                (finding.vector, load >= STILL_FLOODING)
            {
                context.suspects.push(ServiceKey { address, proto, port });
            }
            let is_victim = match self.is_attacked(address) {
                true => total_load >= STILL_FLOODING,
                false => total_load >= 1.0 && floods[&address].load(&threshold) >= MIN_VICTIM,
            };
            let is_touched = self
                .destinations
                .get(&address)
                .is_some_and(|own| own.measures_for(finding.vector).next().is_some());
            let is_harmless = is_touched || !matches!(finding.vector, Vector::Service { .. });
            // A service may be slow, or may have answered its clients before the guard was on.
            let is_unsure = finding.evidence == Evidence::Ignored && times[0] < KEEPALIVE_TIME;
            let least = if is_unsure { MIN_AT_NEW_SERVICE } else { MIN_AT_SERVICE };
            if is_victim && load >= if is_harmless { floor } else { floor.max(least) } {
                self.answer(context, finding, total.packets() / total_load);
            }
        }
    }

    fn answer<H: Host, M>(
        &mut self,
        context: &Context<'_, H, M>,
        finding: &Finding<'_>,
        threshold_packets: f64,
    ) {
        let address = finding.destination;
        let own = self.destinations.get(&address).into_iter();
        let in_force =
            own.flat_map(|destination| destination.measures_for(finding.vector)).collect();
        let threshold_packets =
            context.seen.settings.threshold().packets_per_second().unwrap_or(threshold_packets);
        let situation = Situation {
            host: context.seen.host,
            services: context.services,
            in_force,
            threshold_packets,
            now: context.now,
        };
        let measures = situation.answer(finding);
        let destination =
            self.destinations.entry(address).or_insert_with(|| Destination::new(address));
        // A smaller rest may be real requests that were lost, and must not keep an attack alive.
        let load = finding.rate.load(&context.seen.settings.threshold());
        if measures.is_empty() && destination.flooded_at.is_some() && load >= STILL_FLOODING {
            destination.note_flood(context.now, &mut self.events);
            destination.keep(finding.vector, context.now);
            let reason =
                "part of the flood cannot be told from real clients, so it is only bounded";
            self.events.push(Event::Unstopped { destination: address, reason });
        }
        for measure in measures {
            self.take(context, address, measure);
        }
    }

    fn find_overloads<H: Host, M: Memory>(&mut self, context: &mut Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let (threshold, rates) = (seen.settings.threshold(), context.history.rates(5));
        if let Some(capacity) = &seen.settings.capacity {
            let passed = |rate: &Volume| capacity.load(rate.passed_packets, rate.passed_bytes);
            // Allow for the error of sampling, and for other measures that are about to take effect.
            for (&address, _) in rates.iter().filter(|(_, rate)| passed(rate) > 1.05) {
                overload::shed_at_capacity(address, capacity)
                    .for_each(|measure| drop(self.take(context, address, measure)));
            }
        }
        let is_busy = |address| {
            rates.get(&address).is_some_and(|rate| rate.load(&threshold) >= 0.9)
                || self.is_attacked(address)
        };
        if !rates.keys().any(|&address| is_busy(address)) {
            self.losses = Losses::default();
            return;
        }
        let (sources, times) = ((seen.host, context.services), [0, now]);
        let window =
            history::window(context.history.judged().take(WINDOW), |_, _| true, sources, times);
        let mut busy = overload::by_service(&window);
        busy.retain(|key, group| {
            let passed = Volume::of(&group.iter().map(|judged| &judged.sample).collect_vec())
                / window.seconds;
            let measures =
                self.destinations.get(&key.address).into_iter().flat_map(|own| &own.held);
            let own = measures.filter(|held| held.measure.vector == key.vector()).collect_vec();
            let stopped: Volume = own.iter().map(|held| held.rate).sum();
            // While a new measure is taking effect, the losses are about to end by themselves.
            let is_settled = own.iter().all(|held| {
                held.shedding.is_none() && context.history.number > held.written_in + 4
            });
            is_busy(key.address) && (passed + stopped).load(&threshold) >= 0.5 && is_settled
        });
        for (key, served) in self.losses.step(&window, &busy) {
            let shedding = Shedding::new(served, now);
            if let Some(held) =
                self.take(context, key.address, overload::shed_at(key, shedding.limit))
            {
                held.shedding = Some(shedding);
            }
        }
        context.suspects.extend(busy.keys().filter(|key| self.losses.is_losing(key)));
        if seen.settings.mode() == GuardMode::Enforce {
            self.adjust_shedding(context);
        }
    }

    fn adjust_shedding<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        let mut changed = Vec::new();
        for destination in self.destinations.values_mut() {
            for held in &mut destination.held {
                let Vector::Service { proto, port } = held.measure.vector else { continue };
                // Skip one more step, in which the socket's buffer empties.
                let first = held.written_in + 3;
                let steps = context.history.judged().take(4).filter(|step| step.number >= first);
                let Some(shedding) = held.shedding.as_mut().filter(|_| steps.clone().count() >= 2)
                else {
                    continue;
                };
                let key = ServiceKey { address: destination.address, proto, port };
                let is_limited =
                    steps.clone().flat_map(|step| &step.stopped).any(|(id, _)| *id == held.id);
                let window = history::window(
                    steps,
                    |_, _| true,
                    (context.seen.host, context.services),
                    [0, context.now],
                );
                let group = overload::by_service(&window).remove(&key).unwrap_or_default();
                held.has_socket_lost |= window.socket_loss(key) > 0.0;
                let load = overload::load(&window, key, &group, is_limited, held.has_socket_lost);
                if shedding.adjust(load, context.now) {
                    held.measure = overload::shed_at(key, shedding.limit);
                    held.written_in = context.history.number;
                    changed.push(Event::MeasureTaken {
                        destination: key.address,
                        id: held.id,
                        measure: held.measure.clone(),
                    });
                }
            }
        }
        self.events.extend(changed);
    }

    fn probe_dns_servers<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let threshold = seen.settings.threshold();
        self.probed_until.retain(|_, until| *until > now);
        let steps = context.history.latest().take(WINDOW);
        let rushes = probe::rushes(steps, seen.host, &threshold);
        for (key, (queries, rate)) in
            rushes.into_iter().filter(|_| seen.settings.mode() == GuardMode::Enforce)
        {
            let base = self
                .destinations
                .get_mut(&key.address)
                .and_then(|own| own.find(key.vector(), Layer::Base));
            let next = match base {
                Some(held)
                    if held.measure.remedy == Remedy::Probe
                        && held.verdicts >= probe::MIN_VERDICTS =>
                {
                    // The share moves slowly from one, so real clients bring it down only so far.
                    let is_forged =
                        held.flood_share > 0.5 && (rate * held.flood_share).load(&threshold) >= 0.9;
                    held.needed_at = held.needed_at.saturating_sub(PROBE_TIME);
                    is_forged.then(|| probe::challenge_all(key))
                }
                Some(held) if held.measure.remedy == Remedy::Probe => None,
                _ if self.probed_until.contains_key(&key) => None,
                None => probe::probe(key, &queries, context.history.number),
                Some(_) => None,
            };
            if let Some(measure) = next {
                let pause = if measure.remedy == Remedy::Probe { PROBE_PAUSE } else { 0 };
                self.probed_until.insert(key, now + pause);
                self.take(context, key.address, measure);
            }
        }
    }

    /// Keeps the measures that are needed, lifts the others after the hold, and ends attacks.
    fn maintain<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let (threshold, hold) =
            (seen.settings.threshold(), seen.settings.hold_time().as_nanos() as u64);
        let all = self.destinations.values().flat_map(|destination| &destination.held);
        let total_load = all.map(Held::flood).sum::<Volume>().load(&threshold);
        let (rates, latest) = (context.history.rates(5), context.history.latest().next());
        for destination in self.destinations.values_mut() {
            let rate = rates.get(&destination.address).copied().unwrap_or_default();
            let is_needed = |held: &&Held| match held.measure.remedy {
                Remedy::Probe => false,
                Remedy::Shed(_) => held.rate.packets() > 0.01 * rate.passed_packets,
                _ => {
                    total_load >= STILL_FLOODING
                        && held.flood().load(&threshold) >= MIN_VECTOR * total_load.max(1.0) / 2.0
                }
            };
            let needed = destination
                .held
                .iter()
                .filter(is_needed)
                .map(|held| (held.id, held.measure.vector))
                .collect_vec();
            for &(id, vector) in &needed {
                destination
                    .held
                    .iter_mut()
                    .filter(|held| held.id == id)
                    .for_each(|held| held.needed_at = now);
                destination.keep(vector, now);
                destination.note_flood(now, &mut self.events);
            }
            if let Some(step) = latest
                .filter(|_| destination.flooded_at.is_some_and(|time| now - time < SECOND / 2))
            {
                self.events.push(review::traffic(destination, step, rate, seen.settings.mode()));
            }
            review::spare_open_ports(
                destination,
                context.history.number,
                seen.host,
                context.services,
                now,
                &mut self.events,
            );
            let is_due = |held: &Held| match held.measure.remedy {
                Remedy::Probe => now - held.needed_at >= PROBE_TIME,
                // It stops mostly real clients, and many of them.
                Remedy::Challenge
                    if held.flood_share < 0.1 && held.rate.load(&threshold) >= STILL_FLOODING =>
                {
                    true
                }
                _ => now - held.needed_at > hold,
            };
            destination.lift(is_due, &mut self.events);
            if destination.flooded_at.is_some_and(|time| now - time > hold) {
                destination.end(&mut self.events);
            }
        }
        self.destinations.retain(|_, destination| {
            destination.flooded_at.is_some() || !destination.held.is_empty()
        });
    }

    /// A service learns no new clients while it is attacked or suspected to be, or the flood's
    /// sources would become known.
    fn set_learning<H, M: Memory>(&mut self, context: &Context<'_, H, M>) {
        let measured = self.destinations.values().flat_map(|destination| {
            let at_address = context
                .services
                .iter()
                .map(|(key, _)| *key)
                .filter(|key| key.address == destination.address);
            at_address.filter(|key| {
                destination
                    .measures_for(key.vector())
                    .chain(destination.measures_for(Vector::Everything))
                    .next()
                    .is_some()
            })
        });
        let closed = measured.chain(context.suspects.iter().copied()).collect_vec();
        let stop_until = |key: &ServiceKey, time| {
            let address =
                Address { high: (key.address.bits() >> 64) as u64, low: key.address.bits() as u64 };
            let service = Service::of(context.seen.memory, address, key.proto, key.port);
            services::stop_learning_until(context.seen.memory, service, time);
        };
        // The long time covers a restart of the daemon, and the short one a pause in a suspicion.
        self.closed.iter().for_each(|key| stop_until(key, context.now + SECOND / 2));
        closed.iter().for_each(|key| stop_until(key, context.now + 60 * SECOND));
        self.closed = closed;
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
