//! Answers the findings that are large enough to act on.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::{GuardMode, Proto};

use crate::SECOND;
use crate::evidence::{
    Evidence, Finding, Host, Judged, KEEPALIVE_TIME, ServiceKey, ServiceRecord, Services, Vector,
};
use crate::measures::{Remedy, Situation};
use crate::packets::Volume;
use crate::watch::destination::Destination;
use crate::watch::events::Event;
use crate::watch::history::{self, Step};

use super::{Context, MIN_VECTOR, STILL_FLOODING, WINDOW, Watch};

/// While the interface as a whole is flooded, an address with this share of the threshold is attacked.
const MIN_VICTIM: f64 = 0.1;
/// It takes this share of the threshold before a service is first touched.
const MIN_AT_SERVICE: f64 = 0.05;
/// The same for unanswered UDP, in the first seconds of watching.
const MIN_AT_NEW_SERVICE: f64 = 0.5;
/// How much longer than usual the guard waits for answers, before it first touches a UDP service.
const WAIT_FOR_ANSWERS: u64 = SECOND * 28 / 100;
/// The steps that evidence is weighed over while only a trickle shows the flood.
const TRICKLE_WINDOW: usize = 10;

/// Whether a service left about as much unanswered before. It may answer its clients only now and
/// then, and last have done so before the guard was on.
fn may_be_usual(finding: &Finding<'_>, services: &Services) -> bool {
    let (Vector::Service { proto, port }, Evidence::Ignored) = (finding.vector, finding.evidence)
    else {
        return false;
    };
    let record = services.get(ServiceKey { address: finding.destination, proto, port });
    let usual = record.and_then(ServiceRecord::usual_untaken_rate);
    usual.is_none_or(|usual| finding.rate.packets() < 3.0 * usual)
}

impl Watch {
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

    pub(super) fn find_floods<H: Host, M: Memory>(&mut self, context: &mut Context<'_, H, M>) {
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
            let is_harmless = match finding.vector {
                Vector::Service { proto, port } => {
                    let stopped = context.history.stopped_at(ServiceKey { address, proto, port });
                    is_touched
                        || proto == Proto::UDP.0 && stopped.load(&threshold) >= MIN_AT_SERVICE
                }
                _ => true,
            };
            let is_unsure = times[0] < KEEPALIVE_TIME && may_be_usual(finding, context.services);
            let least = if is_unsure { MIN_AT_NEW_SERVICE } else { MIN_AT_SERVICE };
            if is_victim && load >= if is_harmless { floor } else { floor.max(least) } {
                if !is_touched && self.is_too_soon(finding, context.services, now) {
                    continue;
                }
                self.answer(context, finding, total.packets() / total_load);
            }
        }
    }

    /// Whether a service gets more time before it is first touched. A rush may have slowed it
    /// down, or it may be restarting behind NAT.
    fn is_too_soon(&mut self, finding: &Finding<'_>, services: &Services, now: u64) -> bool {
        let Vector::Service { proto, port } = finding.vector else { return false };
        let key = ServiceKey { address: finding.destination, proto, port };
        let wait = match finding.evidence {
            Evidence::Ignored => WAIT_FOR_ANSWERS,
            Evidence::Refused if services.get(key).is_some_and(ServiceRecord::is_long_quiet) => {
                SECOND
            }
            _ => return false,
        };
        self.suspected_since.retain(|_, since| now - *since < KEEPALIVE_TIME);
        now - *self.suspected_since.entry(key).or_insert(now) < wait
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
}
