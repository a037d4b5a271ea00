//! Begins and adjusts shedding.

use itertools::Itertools;
use xdpd_abi::sources::Memory;

use crate::evidence::{Host, ServiceKey, ServiceRecord};
use crate::measures::Shedding;
use crate::packets::Volume;
use crate::watch::history;
use crate::watch::overload::{self, Losses};

use super::{Context, WINDOW, Watch};

impl Watch {
    pub(super) fn find_overloads<H: Host, M: Memory>(&mut self, context: &mut Context<'_, H, M>) {
        let (seen, now) = (context.seen, context.now);
        let mut over_capacity = Vec::new();
        for (&address, rate) in &self.rates.0 {
            let Some(capacity) = &seen.networks.protection(address).capacity else { continue };
            // Allow for the error of sampling, and for other measures that are about to take effect.
            let load = capacity.load(rate.volume.passed_packets, rate.volume.passed_bytes);
            if load > 1.05 && load * rate.confidence() > 1.0 {
                over_capacity.extend(
                    overload::shed_at_capacity(address, capacity).map(|measure| (address, measure)),
                );
            }
        }
        for (address, measure) in over_capacity {
            self.take(context, address, measure);
        }
        let is_busy = |address| {
            self.rates.at(address).load(context.threshold(address)) >= 0.9
                || !self.destinations.is_calm(address)
        };
        if !self.rates.0.keys().any(|&address| is_busy(address)) {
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
            let measures = self.destinations.around(key.address).flat_map(|own| &own.held);
            let own = measures.filter(|held| held.measure.vector == key.vector()).collect_vec();
            let stopped: Volume = own.iter().map(|held| held.rate).sum();
            // While a new measure is taking effect, the losses are about to end by themselves.
            let is_settled = own.iter().all(|held| {
                held.shedding.is_none() && context.history.number > held.written_in + 4
            });
            is_busy(key.address)
                && (passed + stopped).load(context.threshold(key.address)) >= 0.5
                && is_settled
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
        self.adjust_shedding(context);
    }

    fn adjust_shedding<H: Host, M>(&mut self, context: &Context<'_, H, M>) {
        for destination in self.destinations.iter_mut().filter(|own| context.enforces(own.address))
        {
            for held in &mut destination.held {
                let Some(key) = ServiceKey::at(destination.address, held.measure.vector) else {
                    continue;
                };
                // Skip one more step, in which the socket's buffer empties.
                let first = held.written_in + 3;
                let steps = context.history.judged().take(4).filter(|step| step.number >= first);
                let Some(shedding) = held.shedding.as_mut().filter(|_| steps.clone().count() >= 2)
                else {
                    continue;
                };
                let is_limited = steps.clone().any(|step| step.stopped_by.contains_key(&held.id));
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
                    let measure = overload::shed_at(key, shedding.limit);
                    held.rewrite(key.address, measure, context.history.number, &mut self.events);
                    held.written_in = context.history.number;
                }
            }
        }
    }
}
