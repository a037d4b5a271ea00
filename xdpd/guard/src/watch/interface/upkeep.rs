//! Keeps or lifts the measures in force, and says which services may learn new clients.

use itertools::Itertools;
use xdpd_abi::context::Address;
use xdpd_abi::sources::{Memory, Service, services};

use crate::SECOND;
use crate::evidence::{Evidence, Host, ServiceKey, Vector};
use crate::measures::Remedy;
use crate::measures::{Layer, Measure};
use crate::packets::Volume;
use crate::watch::destination::Held;
use crate::watch::review;
use xdpd_abi::fields::Field;

use super::{Context, MIN_VECTOR, PROBE_TIME, STILL_FLOODING, Watch};

impl Watch {
    /// Keeps the measures that are needed, lifts the others after the hold, and ends attacks.
    pub(super) fn maintain<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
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
            let address = destination.address;
            let has_slowed = |vector| {
                let Vector::Service { proto, port } = vector else { return false };
                let record = context.services.get(ServiceKey { address, proto, port });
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
        let held = self
            .destinations
            .values()
            .flat_map(|own| own.held.iter().map(|held| (own.address, &held.measure)));
        let drops = held.filter(|(_, measure)| is_for_all_ports(measure));
        for (address, drop) in
            drops.map(|(address, measure)| (address, measure.clone())).collect_vec()
        {
            self.take(context, address, Measure { remedy: Remedy::Challenge, ..drop });
        }
    }

    /// A service learns no new clients while it is attacked or suspected to be, or the flood's
    /// sources would become known.
    pub(super) fn set_learning<H, M: Memory>(&mut self, context: &Context<'_, H, M>) {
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
