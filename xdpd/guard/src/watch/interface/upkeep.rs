//! Keeps or lifts the measures in force, and says which services may learn new clients.

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::sources::{Memory, services};
use xdpd_policy::GuardMode;

use super::{Context, MIN_VECTOR, PROBE_TIME, STILL_FLOODING, Watch};
use crate::SECOND;
use crate::evidence::{AnswerPath, Evidence, Host, ServiceKey, Vector};
use crate::measures::{Layer, Measure, Remedy, for_suitable_addresses};
use crate::watch::destination::{Destination, Held};
use crate::watch::events::Event;
use crate::watch::review;

/// Slow chores for other hosts are done once in this many steps.
const STEPS_PER_TURN: u64 = 10;

impl Watch {
    /// Keeps the measures that are needed, lifts the others after the hold, and ends attacks.
    pub(super) fn maintain<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let (hold, latest) = (seen.hold.as_nanos() as u64, context.history.latest().next());
        let floods =
            self.destinations.iter().map(|own| (own.address, own.stopped_flood())).collect();
        let totals = context.counted_together(&floods);
        for (number, destination) in (0..).zip(self.destinations.iter_mut()) {
            let (address, threshold) =
                (destination.address, context.threshold(destination.address));
            let (rate, total_load) = (self.rates.at(address), totals[&address].load(threshold));
            let is_needed = |held: &&Held| match held.measure.remedy {
                Remedy::Probe => false,
                Remedy::Shed(_) => held.rate.packets() > 0.01 * rate.passed_packets,
                _ => {
                    total_load >= STILL_FLOODING
                        && held.flood().load(threshold) >= MIN_VECTOR * total_load.max(1.0) / 2.0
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
                self.events.push(review::traffic(
                    destination,
                    step,
                    rate,
                    context.enforces(address),
                ));
            }
            // There may be hundreds of other hosts, so they take turns.
            if seen.host.is_own(address)
                || (context.history.number + number).is_multiple_of(STEPS_PER_TURN)
            {
                review::spare_open_ports(
                    destination,
                    context.history.number,
                    seen.host,
                    context.services,
                    now,
                    &mut self.events,
                );
                spare_addresses(destination, context, &mut self.events);
            }
            let has_slowed = |vector| {
                let record =
                    ServiceKey::at(address, vector).and_then(|key| context.services.get(key));
                record.is_some_and(|record| record.slowed_at == Some(now))
            };
            let is_due = |held: &Held| match held.measure.remedy {
                Remedy::Probe => now - held.needed_at >= PROBE_TIME,
                _ if held.measure.evidence == Evidence::Ignored
                    && has_slowed(held.measure.vector) =>
                {
                    true
                }
                // It stops mostly real clients, and many of them.
                Remedy::Challenge
                    if held.flood_share < 0.1 && held.rate.load(threshold) >= STILL_FLOODING =>
                {
                    true
                }
                _ => now - held.needed_at > hold,
            };
            destination.lift(is_due, &mut self.events);
            let is_off = seen.networks.protection(address).mode == GuardMode::Off;
            if is_off || destination.flooded_at.is_some_and(|time| now - time > hold) {
                destination.end(&mut self.events);
            }
        }
        self.destinations.remove_idle();
    }

    /// Once NAT appears, as when a container starts, a port without a socket may lead somewhere.
    pub(super) fn follow_nat<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        let may_redirect = context.seen.host.may_redirect();
        if std::mem::replace(&mut self.could_redirect, may_redirect) || !may_redirect {
            return;
        }
        let is_for_all_ports = |measure: &&Measure| {
            matches!(measure.vector, Vector::ClosedPorts { .. })
                && (measure.layer, measure.remedy) == (Layer::Base, Remedy::Unwanted)
                && measure.signature.numbers(Field::Dport).is_empty()
        };
        let drops = self.measures().filter(|(_, address, measure)| {
            context.seen.host.is_own(*address) && is_for_all_ports(measure)
        });
        for (address, drop) in
            drops.map(|(_, address, measure)| (address, measure.clone())).collect_vec()
        {
            self.take(context, address, Measure { remedy: Remedy::Challenge, ..drop });
        }
    }

    /// A service learns no new clients while it is attacked or suspected to be, or the flood's
    /// sources would become known.
    pub(super) fn set_learning<H, M: Memory>(&mut self, context: &Context<'_, H, M>) {
        let (memory, now) = (context.seen.memory, context.now);
        let stop_until = |key: &ServiceKey, time| {
            services::stop_learning_until(memory, key.in_memory(memory), time)
        };
        let mut closed = context.suspects.clone();
        for destination in self.destinations.iter() {
            let is_measured = |key: &&ServiceKey| {
                destination
                    .held
                    .iter()
                    .any(|held| [key.vector(), Vector::Everything].contains(&held.measure.vector))
            };
            let measured = context
                .services
                .inside(destination.address)
                .map(|(key, _)| key)
                .filter(is_measured);
            if destination.address.is_one_address() {
                closed.extend(measured);
            } else if context.history.number.is_multiple_of(STEPS_PER_TURN) {
                // A prefix may have thousands of services.
                measured.for_each(|key| stop_until(key, now + 5 * SECOND));
            }
        }
        // The long time covers a restart of the daemon, and the short one a pause in a suspicion.
        self.closed.iter().for_each(|key| stop_until(key, now + SECOND / 2));
        closed.iter().for_each(|key| stop_until(key, now + 60 * SECOND));
        // A balancer's SYNs get a SYN proof only if the programs are told that it has servers.
        for key in closed.iter().filter(|key| {
            key.vector().is_syns() && context.services.paths.of(key.address) == AnswerPath::Unseen
        }) {
            services::note_foreign_listener(memory, key.in_memory(memory), now);
        }
        self.closed = closed;
    }
}

/// Follows changes of the networks, and of the ways that answers take.
fn spare_addresses<H, M>(
    destination: &mut Destination,
    context: &Context<'_, H, M>,
    events: &mut Vec<Event>,
) {
    let (address, mut unsuitable) = (destination.address, Vec::new());
    let may_change =
        !address.is_one_address() || context.services.paths.of(address) == AnswerPath::Unseen;
    for held in destination.held.iter_mut().filter(|_| may_change) {
        match for_suitable_addresses(
            &held.measure,
            address,
            context.seen.networks,
            context.services,
            context.now,
        ) {
            Some(measure) => held.rewrite(address, measure, context.history.number, events),
            None => unsuitable.push(held.id),
        }
    }
    destination.lift(|held| unsuitable.contains(&held.id), events);
}
