//! Answers the findings that are large enough to act on.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;

use crate::SECOND;
use crate::evidence::{
    Evidence, Finding, Host, Judged, KEEPALIVE_TIME, MIN_SAMPLES, ServiceKey, ServiceRecord,
    Services, Vector,
};
use crate::measures::{Remedy, Situation};
use crate::packets::Volume;
use crate::watch::destination::Destination;
use crate::watch::events::Event;
use crate::watch::history::{self, Step};
use crate::watch::spread::Search;

use super::{Context, MIN_VECTOR, MIN_VICTIM, STILL_FLOODING, WINDOW, Watch};

/// It takes this share of the threshold before a service is first touched.
const MIN_AT_SERVICE: f64 = 0.05;
/// The same for unanswered UDP, in the first seconds of watching.
const MIN_AT_NEW_SERVICE: f64 = 0.5;
/// How much longer than usual the guard waits for answers, before it first touches a UDP service.
const WAIT_FOR_ANSWERS: u64 = SECOND * 28 / 100;
/// The steps that evidence is weighed over while only a trickle shows the flood.
const TRICKLE_WINDOW: usize = 10;
/// With much traffic or many victims, a short window has too few samples of each. So every few
/// steps the other hosts' addresses are weighed over a long one.
const LONG_WINDOW: usize = 12;
const LONG_WINDOW_PERIOD: u64 = 4;

/// Whether a service left about as much unanswered before. It may answer its clients only now and
/// then, and last have done so before the guard was on.
fn may_be_usual(finding: &Finding<'_>, services: &Services) -> bool {
    let key = ServiceKey::at(finding.destination, finding.vector)
        .filter(|_| finding.evidence == Evidence::Ignored);
    let Some(key) = key else { return false };
    let usual = services.get(key).and_then(ServiceRecord::usual_untaken_rate);
    usual.is_none_or(|usual| finding.rate.packets() < 3.0 * usual)
}

impl Watch {
    /// Whether a measure has dealt with a packet that passed: by letting it through on purpose, or
    /// by having been taken since. In report mode, all that it matches would have been stopped.
    fn is_dealt_with<H: Host, M>(
        &self,
        context: &Context<'_, H, M>,
        step: &Step,
        judged: &Judged,
    ) -> bool {
        let deals_with_it = |destination: &Destination| {
            destination.held.iter().any(|held| {
                let lets_through =
                    matches!(held.measure.remedy, Remedy::Limit(_) | Remedy::Cookies);
                let has_not_stopped =
                    || !held.was_in_force_for(step) || !context.enforces(destination.address);
                (lets_through || !judged.is_taken() && has_not_stopped()) && held.is_against(judged)
            })
        };
        judged.sample.is_trickled
            || judged
                .sample
                .dst()
                .is_some_and(|address| self.destinations.around(address).any(deals_with_it))
    }

    /// Returns the findings in the latest `length` steps, and the regions that look flooded.
    fn findings<'a, H: Host, M>(
        &self,
        context: &Context<'a, H, M>,
        length: usize,
    ) -> (Vec<Finding<'a>>, BTreeSet<Prefix>) {
        let (seen, steps) = (context.seen, context.history.judged().take(length));
        let rate = steps.clone().map(|step| step.traffic.total()).sum::<Volume>()
            / history::seconds_of(steps.clone());
        if seen
            .networks
            .all()
            .iter()
            .all(|protection| rate.load(&protection.threshold) < STILL_FLOODING)
        {
            return Default::default();
        }
        let keeps = |step: &Step, judged: &Judged| !self.is_dealt_with(context, step, judged);
        let window = history::window(
            steps,
            keeps,
            (seen.host, context.services),
            [self.watched_for(context.now), context.now],
        );
        let search = Search {
            window: &window,
            networks: seen.networks,
            destinations: &self.destinations,
            suspected_since: &self.spread_since,
        };
        let (mut findings, spread) = (window.findings(), search.run());
        findings.retain(|finding| !spread.addresses.contains(&finding.destination));
        findings.extend(spread.findings);
        (findings, spread.suspects)
    }

    fn watched_for(&self, now: u64) -> u64 {
        now - self.started_at.unwrap_or(now)
    }

    pub(super) fn find_floods<H: Host, M: Memory>(&mut self, context: &mut Context<'_, H, M>) {
        let (mut findings, regions) =
            self.findings(context, if self.expects_trickle { TRICKLE_WINDOW } else { WINDOW });
        let since =
            |region| (region, self.spread_since.get(&region).copied().unwrap_or(context.now));
        self.spread_since = regions.into_iter().map(since).collect();
        let is_elsewhere = |destination: Prefix| {
            destination.is_one_address() && !context.seen.host.is_own(destination)
        };
        if context.history.number.is_multiple_of(LONG_WINDOW_PERIOD)
            && self.rates.0.keys().any(|&address| is_elsewhere(address))
        {
            let found: BTreeSet<_> =
                findings.iter().map(|finding| (finding.destination, finding.vector)).collect();
            let more = self.findings(context, LONG_WINDOW).0.into_iter();
            // The short window is right about whatever it has enough samples of.
            let is_small = |finding: &Finding<'_>| finding.flood.len() < MIN_SAMPLES * LONG_WINDOW;
            findings.extend(more.filter(|finding| {
                is_elsewhere(finding.destination)
                    && is_small(finding)
                    && !found.contains(&(finding.destination, finding.vector))
            }));
        }
        let mut floods: BTreeMap<_, _> =
            self.destinations.iter().map(|own| (own.address, own.stopped_flood())).collect();
        for finding in &findings {
            let flood = floods.entry(finding.destination).or_default();
            *flood = *flood + finding.rate;
        }
        let totals = context.counted_together(&floods);
        for finding in
            findings.iter().sorted_by(|a, b| b.rate.packets().total_cmp(&a.rate.packets()))
        {
            let (destination, threshold) =
                (finding.destination, context.threshold(finding.destination));
            let (load, total) = (finding.rate.load(threshold), totals[&destination]);
            context.suspects.extend(
                ServiceKey::at(destination, finding.vector).filter(|_| load >= STILL_FLOODING),
            );
            let total_load = total.load(threshold);
            let is_victim = match self.destinations.is_attacked(destination) {
                true => total_load >= STILL_FLOODING,
                // A prefix has findings only once its whole flood is over the threshold.
                false => {
                    (total_load >= 1.0 || !destination.is_one_address())
                        && floods[&destination].load(threshold) >= MIN_VICTIM
                }
            };
            if is_victim
                && load >= MIN_VECTOR * total_load.max(1.0)
                && self.may_touch(context, finding)
            {
                self.answer(context, finding, total.packets() / total_load);
            }
        }
    }

    /// A service may have real clients, so it takes more before it is first touched. It also gets
    /// some time: a rush may have slowed it down, or it may be restarting behind NAT.
    fn may_touch<H: Host, M>(
        &mut self,
        context: &Context<'_, H, M>,
        finding: &Finding<'_>,
    ) -> bool {
        let Finding { destination, vector, evidence, rate, .. } = *finding;
        let (threshold, now) = (context.threshold(destination), context.now);
        let own = self.destinations.get(destination);
        let is_touched = own.is_some_and(|own| own.measures_for(vector).next().is_some());
        let wait = match ServiceKey::at(destination, vector) {
            // Other evidence for what a limit drops says more, so it gets time to show.
            None if vector == Vector::Everything && !self.destinations.is_attacked(destination) => {
                SECOND
            }
            Some(key) if !is_touched => {
                let is_stopped_already = !vector.is_syns()
                    && context.history.stopped_at(key).load(threshold) >= MIN_AT_SERVICE;
                let is_unsure = self.watched_for(now) < KEEPALIVE_TIME
                    && may_be_usual(finding, context.services);
                let least = if is_unsure { MIN_AT_NEW_SERVICE } else { MIN_AT_SERVICE };
                if !is_stopped_already && rate.load(threshold) < least {
                    return false;
                }
                match evidence {
                    Evidence::Ignored => WAIT_FOR_ANSWERS,
                    Evidence::Refused
                        if context.services.get(key).is_some_and(ServiceRecord::is_long_quiet) =>
                    {
                        SECOND
                    }
                    _ => return true,
                }
            }
            _ => return true,
        };
        self.suspected_since.retain(|_, since| now - *since < KEEPALIVE_TIME);
        now - *self.suspected_since.entry((destination, vector)).or_insert(now) >= wait
    }

    fn answer<H: Host, M>(
        &mut self,
        context: &Context<'_, H, M>,
        finding: &Finding<'_>,
        threshold_packets: f64,
    ) {
        let (address, threshold) = (finding.destination, context.threshold(finding.destination));
        // A smaller rest may be real requests that were lost, and must not keep an attack alive.
        let is_large = finding.rate.load(threshold) >= STILL_FLOODING;
        if finding.vector == Vector::Everything {
            if is_large && self.has_room_for(address) {
                let destination = self.destinations.get_or_add(address);
                destination.note_flood(context.now, &mut self.events);
                self.events.extend(
                    destination
                        .held
                        .is_empty()
                        .then_some(Event::OverLimit { destination: address }),
                );
            }
            return;
        }
        let own = self.destinations.get(address).into_iter();
        let situation = Situation {
            host: context.seen.host,
            services: context.services,
            in_force: own
                .flat_map(|destination| destination.measures_for(finding.vector))
                .collect(),
            threshold_packets: threshold.packets_per_second().unwrap_or(threshold_packets),
            is_large,
            now: context.now,
        };
        let measures = situation.answer(finding);
        let attacked = self.destinations.get_mut(address).filter(|own| own.is_attacked());
        if let Some(destination) = attacked.filter(|_| measures.is_empty() && is_large) {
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
