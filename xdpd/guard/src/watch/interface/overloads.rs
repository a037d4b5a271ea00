//! Begins and adjusts shedding.

use itertools::Itertools;
use xdpd_abi::sources::Memory;
use xdpd_policy::GuardMode;

use crate::evidence::{Host, ServiceKey, ServiceRecord, Vector};
use crate::measures::Shedding;
use crate::packets::Volume;
use crate::watch::events::Event;
use crate::watch::history::{self};
use crate::watch::overload::{self, Losses};

use super::{Context, WINDOW, Watch};

impl Watch {
    pub(super) fn find_overloads<H: Host, M: Memory>(&mut self, context: &mut Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let (threshold, rates) = (seen.settings.threshold(), context.history.rates(5));
        if let Some(capacity) = &seen.settings.capacity {
            let passed = |rate: &Volume| capacity.load(rate.passed_packets, rate.passed_bytes);
            // Allow for the error of sampling, and for other measures that are about to take effect.
            for (&address, _) in rates.iter().filter(|(_, rate)| passed(rate) > 1.05) {
                for measure in overload::shed_at_capacity(address, capacity) {
                    self.take(context, address, measure);
                }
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
            let usual = context.services.get(key).map_or(0.0, ServiceRecord::usual_rate);
            // A socket's drops are exact, but missing answers may only be late.
            let has_socket_lost = window.socket_loss(key) > 0.0;
            let shedding = Shedding::new(served, if has_socket_lost { 0.0 } else { usual }, now);
            if let Some(held) =
                self.take(context, key.address, overload::shed_at(key, shedding.limit))
            {
                (held.shedding, held.has_socket_lost) = (Some(shedding), has_socket_lost);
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
}
