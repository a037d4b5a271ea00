//! Weighs traffic for which there are no sockets or counters to ask: that for a server on another
//! host, and that for many addresses together. All it goes by is what was seen to come back.

use foldhash::HashSet;
use itertools::Itertools;

use super::host::Host;
use super::paths::AnswerPath;
use super::record::{ServiceKey, ServiceRecord};
use super::vector::{DNS_PORT, Vector, has_socket};
use super::verdict::{Judged, Verdict};
use super::window::{
    Evidence, KEEPALIVE_TIME, Weighed, Window, has_random_protocols, is_refused, samples,
    weigh_pings,
};
use crate::SECOND;
use crate::packets::Sample;
use crate::packets::sample::{ACK, RST, has_destinations, has_senders, packets};

/// Unanswered UDP at more ports than this is not for a service.
const MANY_PORTS: usize = 32;
/// By this time, those who were sending steadily when the guard was turned on are known.
const LEARNING_TIME: u64 = 3 * SECOND;
/// More addresses than this, none of which has ever given a sign, are not in use.
const MANY_HOSTS: usize = 64;
/// A tunnel has fewer ends than this that never get an answer.
const MANY_SENDERS: usize = 64;
/// Real servers ask these in bulk: DNS, NTP and SNMP. Their answers look like a reflection.
const POLLED_PORTS: [u32; 3] = [DNS_PORT, 123, 161];
/// For each request that is answered in time, this many real ones may be slower, or lost.
const REAL_MISSES: f64 = 0.25;

impl<'a, H: Host> Window<'a, H> {
    pub(super) fn weigh_elsewhere(&self, vector: Vector, group: &[&'a Judged]) -> Weighed<'a> {
        // The routes may lead some clients' answers out of an interface that xdpd does not watch.
        let untaken = samples(group, |judged| !judged.is_taken());
        let are_routes_watched = !untaken.is_empty() && self.sees_answers(&untaken);
        let path = |judged: &Judged| match judged.sample.dst() {
            Some(address) if are_routes_watched => self.services.paths.of(address),
            _ => AnswerPath::Unseen,
        };
        let is_seen = |judged: &Judged| path(judged) == AnswerPath::Seen;
        // So many hosts, if they were in use, would have given some sign by now.
        let is_unused =
            self.watched_for > LEARNING_TIME && has_destinations(&untaken, MANY_HOSTS + 1);
        // Nobody has asked for this packet, as far as can be told.
        let is_unasked = |judged: &Judged| match path(judged) {
            AnswerPath::Unknown if is_unused => true,
            AnswerPath::Unknown | AnswerPath::Doubtful => {
                !POLLED_PORTS.contains(&judged.sample.packet.sport)
            }
            known => known == AnswerPath::Seen,
        };
        let refused = |is_flood: &dyn Fn(&Judged) -> bool| {
            let flood = samples(group, |judged| {
                is_refused(judged) || !judged.is_taken() && is_flood(judged)
            });
            Some((Evidence::Refused, flood, f64::MAX))
        };
        match vector {
            _ if vector.is_syns() => self.weigh_syns(vector, group, is_seen),
            Vector::Service { .. } => self.weigh_junk(group, is_seen),
            Vector::ClosedPorts { .. } => {
                let ports = untaken
                    .iter()
                    .filter(|sample| !sample.is_known)
                    .map(|sample| sample.packet.dport);
                let has_many_ports = ports.unique().nth(MANY_PORTS).is_some();
                let is_scattered = has_many_ports && self.watched_for > LEARNING_TIME;
                let has_refused = |key| self.services.quiet_ports_behind.has_refused(key, self.now);
                // A sender that keeps to one port may be talking to a service that answers nobody.
                let is_passing_by = |judged: &Judged| {
                    !judged.has_retried()
                        || is_scattered && is_seen(judged) && !judged.sample.is_known
                };
                // At a few ports, there may be a service whose answers take another way.
                let is_unanswered =
                    |judged: &Judged| is_seen(judged) || has_many_ports && is_unasked(judged);
                refused(&|judged| {
                    ServiceKey::of(&judged.sample).is_some_and(has_refused)
                        || is_unanswered(judged) && is_passing_by(judged)
                })
            }
            Vector::Reflection => {
                refused(&|judged| is_unasked(judged) && !has_socket(&judged.sample))
            }
            // A connection that is older than the guard is stray until the server's next segment.
            Vector::StraySegments => refused(&|judged| {
                is_seen(judged) && !(judged.may_have_exchange && self.watched_for < KEEPALIVE_TIME)
            }),
            Vector::UnaskedIcmp => refused(&is_seen),
            Vector::OrphanFragments => {
                let seen = group
                    .iter()
                    .copied()
                    .filter(|judged| path(judged) != AnswerPath::Unseen)
                    .collect_vec();
                Some((Evidence::Refused, self.orphans(&seen), f64::MAX))
            }
            Vector::Pings => weigh_pings(group),
            Vector::OtherProtocols | Vector::Everything => {
                let is_random = has_random_protocols(&untaken);
                let has_many_senders = has_senders(&untaken, MANY_SENDERS);
                refused(&|judged| is_random || has_many_senders && is_seen(judged))
            }
        }
    }

    fn record_of(&self, sample: &Sample) -> Option<&'a ServiceRecord> {
        self.services.get(ServiceKey::of(sample)?)
    }

    /// Where the answers are unseen, a SYN is real if more segments follow it.
    fn weigh_syns(
        &self,
        vector: Vector,
        group: &[&'a Judged],
        is_seen: impl Fn(&Judged) -> bool,
    ) -> Weighed<'a> {
        let is_at_service = matches!(vector, Vector::Service { .. });
        let is_slow = |judged: &Judged| {
            self.record_of(&judged.sample).is_some_and(|record| record.slow_share() > 0.5)
        };
        // A service that refuses its clients is restarting.
        let flood = samples(group, |judged| {
            !(judged.is_taken() || is_slow(judged) || is_at_service && is_refused(judged))
        });
        let unseen =
            samples(group, |judged| judged.verdict == Verdict::Unanswered && !is_seen(judged));
        let real = self.connections_at(&unseen).min(packets(&unseen)) + self.real_misses(group);
        let is_closed = !is_at_service && 2 * unseen.len() < flood.len();
        let count = packets(&flood) - real;
        Some((if is_closed { Evidence::Refused } else { Evidence::Forged }, flood, count))
    }

    /// An estimate of the connections to the addresses of `syns` that xdpd has no state for. It errs
    /// on the high side, since any of a connection's segments may have been sampled.
    fn connections_at(&self, syns: &[&Sample]) -> f64 {
        let addresses: HashSet<_> = syns.iter().map(|syn| syn.dst()).collect();
        let segments = samples(&self.passed, |judged| {
            !addresses.is_empty()
                && judged.vector == Vector::StraySegments
                && judged.sample.has_flags(ACK | RST, ACK)
                && addresses.contains(&judged.sample.dst())
        });
        let connections =
            segments.into_iter().unique_by(|segment| (segment.src(), segment.packet.sport));
        connections.map(|segment| segment.weight).sum()
    }

    /// Unanswered UDP at one port of several addresses.
    fn weigh_junk(&self, group: &[&'a Judged], is_seen: impl Fn(&Judged) -> bool) -> Weighed<'a> {
        let answers_promptly =
            |record: &ServiceRecord| record.answers_others(self.now) && record.slow_share() <= 0.5;
        let flood = samples(group, |judged| {
            judged.verdict == Verdict::Unanswered
                && judged.is_service_answering
                && is_seen(judged)
                && self.has_waited(judged)
                && self.record_of(&judged.sample).is_some_and(answers_promptly)
        });
        let count = packets(&flood) - self.real_misses(group);
        Some((Evidence::Ignored, flood, count))
    }

    /// How many of the unanswered packets may be real. If the services have stopped answering, that
    /// is all their usual traffic.
    fn real_misses(&self, group: &[&Judged]) -> f64 {
        let keys = group.iter().filter_map(|judged| ServiceKey::of(&judged.sample)).unique();
        let records =
            keys.filter_map(|key| self.services.get(key)).filter(|record| record.answers(self.now));
        let usual = self.seconds * records.map(ServiceRecord::usual_rate).sum::<f64>();
        let taken = packets(&samples(group, Judged::is_taken));
        if 10.0 * taken < usual { usual } else { REAL_MISSES * taken }
    }
}
