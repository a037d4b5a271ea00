//! Weighs a window of samples, and finds the traffic that there is evidence against.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_lists::Prefix;
use xdpd_policy::Proto;

use super::host::Host;
use super::paths::AnswerPath;
use super::record::{ServiceKey, ServiceRecord};
use super::services::FIRST_CLIENT_PORT;
use super::vector::{Vector, has_socket};
use super::verdict::{Judged, Verdict};
use super::window::{
    Evidence, Finding, KEEPALIVE_TIME, MIN_SAMPLES, Weighed, Window, has_random_protocols,
    is_refused, samples, weigh_pings,
};
use crate::packets::sample::{RST, SYN, has_senders, heavy_hitters, packets};
use crate::packets::{Sample, Volume};

/// Fewer senders than this may be a transfer whose other direction the guard does not see.
const MANY_SENDERS: usize = 8;

/// Samples by destination and vector.
type Groups<'a> = BTreeMap<(Prefix, Vector), Vec<&'a Judged>>;

impl<'a, H: Host> Window<'a, H> {
    /// Weighs each address by itself.
    pub fn findings(&self) -> Vec<Finding<'a>> {
        let mut groups = self.groups(Some);
        self.split_off_quiet_ports(&mut groups);
        self.weigh_groups(&groups, |destination, vector, group| {
            self.weigh(destination, vector, group)
        })
    }

    /// Weighs together all the addresses for which `region_of` returns the same prefix.
    pub fn findings_by_region(
        &self,
        region_of: impl Fn(Prefix) -> Option<Prefix>,
    ) -> Vec<Finding<'a>> {
        self.weigh_groups(&self.groups(region_of), |_, vector, group| {
            self.weigh_elsewhere(vector, group)
        })
    }

    /// What a limit has dropped is a group of its own, with the vector `Everything`.
    fn groups(&self, destination_of: impl Fn(Prefix) -> Option<Prefix>) -> Groups<'a> {
        let passed = self.passed.iter().map(|&judged| (judged.vector, judged));
        let limited = self.limited.iter().map(|&judged| (Vector::Everything, judged));
        let keyed = passed.chain(limited).filter_map(|(vector, judged)| {
            Some(((destination_of(judged.sample.dst()?)?, vector), judged))
        });
        keyed.into_group_map().into_iter().filter(|(_, group)| group.len() >= MIN_SAMPLES).collect()
    }

    fn weigh_groups(
        &self,
        groups: &Groups<'a>,
        weigh: impl Fn(Prefix, Vector, &[&'a Judged]) -> Weighed<'a>,
    ) -> Vec<Finding<'a>> {
        let finding = |(&(destination, vector), group): (&_, &Vec<&'a Judged>)| {
            let (evidence, flood, flood_packets) = match vector {
                Vector::Everything => (Evidence::Overload, samples(group, |_| true), f64::MAX),
                _ => weigh(destination, vector, group)?,
            };
            let share = (flood_packets / packets(&flood)).min(1.0);
            let mut volume = Volume::of(&flood);
            // If most of what a limit lets through is a flood, so is what it drops of that kind.
            let limited = groups
                .get(&(destination, Vector::Everything))
                .filter(|_| vector != Vector::Everything);
            if let Some(limited) = limited.filter(|_| 2 * flood.len() > group.len()) {
                let strangers = samples(limited, |judged| !judged.sample.is_known);
                volume = volume + Volume::of(&vector.signature(destination).select(&strangers));
            }
            let (rate, was_refused_aloud) =
                (volume * (share / self.seconds), group.iter().any(|judged| is_refused(judged)));
            (flood.len() as f64 * share >= MIN_SAMPLES as f64).then_some(Finding {
                destination,
                vector,
                evidence,
                flood,
                rate,
                was_refused_aloud,
            })
        };
        groups.iter().filter_map(finding).collect()
    }

    /// A busy port without a socket that never refuses may be redirected. It is weighed by itself.
    fn split_off_quiet_ports(&self, groups: &mut Groups<'a>) {
        let mut quiet = Vec::new();
        for (&(destination, vector), group) in groups
            .iter_mut()
            .filter(|((address, _), _)| self.host.may_redirect() && self.host.is_own(*address))
        {
            let Vector::ClosedPorts { proto } = vector else { continue };
            let all = samples(group, |_| true);
            for (port, _) in heavy_hitters(&all, 0.05, |sample| sample.value(Field::Dport)) {
                let is_at_port = |judged: &Judged| judged.sample.packet.dport == port;
                let is_busy =
                    group.iter().filter(|judged| is_at_port(judged)).count() >= MIN_SAMPLES;
                if is_busy && !group.iter().any(|judged| is_at_port(judged) && is_refused(judged)) {
                    let own = group.extract_if(.., |judged| is_at_port(judged)).collect_vec();
                    quiet.push(((destination, Vector::Service { proto, port }), own));
                }
            }
        }
        quiet.into_iter().for_each(|(key, own)| groups.entry(key).or_default().extend(own));
    }

    fn weigh(&self, destination: Prefix, vector: Vector, group: &[&'a Judged]) -> Weighed<'a> {
        let (is_own, path) = (self.host.is_own(destination), self.services.paths.of(destination));
        let untaken = samples(group, |judged| !judged.is_taken());
        let is_balanced_unseen =
            path == AnswerPath::Unseen && self.host.has_ipvs() && vector.is_syns();
        match ServiceKey::at(destination, vector) {
            Some(key) if is_own && !is_balanced_unseen || path == AnswerPath::Seen => {
                return self.weigh_service(key, group, untaken);
            }
            _ if !is_own || is_balanced_unseen => return self.weigh_elsewhere(vector, group),
            _ => {}
        }
        let refused = |flood: Vec<&'a Sample>| Some((Evidence::Refused, flood, f64::MAX));
        // Flow state alone tells only where both directions are seen.
        let is_unasked = |flood: &[&Sample]| {
            !self.host.may_redirect() || !self.host.has_ipvs() && self.sees_answers(flood)
        };
        match vector {
            Vector::ClosedPorts { proto } if proto == Proto::UDP.0 => {
                let aloud = packets(&samples(group, is_refused));
                Some((Evidence::Refused, untaken, self.refused_udp().max(aloud)))
            }
            Vector::ClosedPorts { .. } if is_unasked(&untaken) => refused(untaken),
            Vector::StraySegments => {
                let is_never_data = |sample: &&Sample| !sample.has_flags(RST | SYN, 0);
                let flood = samples(group, |judged| !has_socket(&judged.sample));
                let may_be_transfer = self.host.may_redirect()
                    && !has_senders(&flood, MANY_SENDERS)
                    && !flood.iter().all(is_never_data);
                refused(if is_unasked(&flood) && !may_be_transfer {
                    flood
                } else {
                    samples(group, is_refused)
                })
            }
            Vector::OrphanFragments => refused(self.orphans(group)),
            Vector::Reflection => {
                // A client's own socket may be waiting for these, if its query left by another way.
                let may_be_asked = |sample: &Sample| {
                    has_socket(sample) && sample.packet.dport >= FIRST_CLIENT_PORT
                };
                let is_sure = !untaken.iter().any(|sample| may_be_asked(sample))
                    || self.sees_answers(&untaken);
                let has_socket = untaken.iter().any(|sample| has_socket(sample));
                let is_flood =
                    is_unasked(&untaken) && is_sure && (!has_socket || has_senders(&untaken, 3));
                refused(if is_flood { untaken } else { samples(group, is_refused) })
            }
            Vector::UnaskedIcmp if is_unasked(&untaken) => refused(untaken),
            Vector::Pings => weigh_pings(group),
            Vector::OtherProtocols => {
                let flood = vector.signature(destination).select(&untaken);
                let is_random = has_random_protocols(&flood);
                let aloud = packets(&samples(group, is_refused));
                let count =
                    if is_random { f64::MAX } else { self.counts.unknown_protocol.max(aloud) };
                Some((Evidence::Refused, flood, count))
            }
            _ => refused(samples(group, is_refused)),
        }
    }

    /// The UDP packets for this host that nothing took: by the kernel's count of those without a
    /// socket or, behind a firewall that drops in silence, by what its other counts leave over.
    fn refused_udp(&self) -> f64 {
        let left_over = if self.host.has_ipvs() { 0.0 } else { self.own_udp - self.counts.taken };
        self.counts.udp_without_socket.max(left_over)
    }

    fn weigh_service(
        &self,
        key: ServiceKey,
        group: &[&'a Judged],
        untaken: Vec<&'a Sample>,
    ) -> Weighed<'a> {
        let (is_own, no_record) = (self.host.is_own(key.address), ServiceRecord::default());
        let record = self.services.get(key).unwrap_or(&no_record);
        let has_socket = group.iter().any(|judged| has_socket(&judged.sample));
        if !has_socket && !record.has_served_lately(self.now) {
            return self.weigh_quiet_port(key, untaken).filter(|_| is_own);
        }
        // A service that is restarting refuses its clients, and they need to hear that.
        if !has_socket && record.had_socket_lately(self.now) {
            return None;
        }
        // Behind NAT only its refusals tell, and the kernel limits how many of those it sends.
        let is_down = group.iter().any(|judged| is_refused(judged))
            && !group.iter().any(|judged| judged.is_taken() && judged.is_fresh(self.now));
        if !has_socket
            && key.proto == Proto::UDP.0
            && (is_down || record.has_just_gone_down(self.now))
        {
            return None;
        }
        let came_while_down =
            |judged: &Judged| has_socket && !super::vector::has_socket(&judged.sample);
        if key.proto == Proto::TCP.0 {
            // A listener that sends no SYN-ACK has a full queue, or no route to a forged source.
            let counts_silence =
                (!is_own || has_socket && !self.host.has_ipvs()) && self.sees_answers(&untaken);
            let is_forged = |judged: &Judged| {
                judged.verdict == Verdict::HalfOpen
                    || judged.verdict == Verdict::Unanswered
                        && counts_silence
                        && !came_while_down(judged)
                        && !(is_own && self.is_accept_queue_full(key))
            };
            let flood = samples(group, is_forged);
            let count = self.beyond_real(record, group, packets(&flood), 0.0);
            return Some((Evidence::Forged, flood, count));
        }
        let flood = samples(group, |judged| {
            judged.verdict == Verdict::Unanswered
                && !came_while_down(judged)
                && self.has_waited(judged)
        });
        let may_be_tunnel = !has_senders(&flood, 3) && self.watched_for < KEEPALIVE_TIME;
        // The way of another host's answers can change at any time, so it takes a recent one.
        let is_answering = is_own || group.iter().any(|judged| judged.is_service_answering);
        if !is_answering
            || !record.answers_others(self.now)
            || may_be_tunnel
            || !self.sees_answers(&flood)
        {
            return None;
        }
        let count = self.beyond_real(record, group, packets(&flood), self.loss(key, group));
        Some((Evidence::Ignored, flood, count))
    }

    fn is_accept_queue_full(&self, key: ServiceKey) -> bool {
        let mut own = self
            .host
            .servers()
            .unwrap_or_default()
            .iter()
            .filter(|server| server.port == key.port && server.serves(key.address, Proto::TCP));
        own.any(|server| server.is_queue_full)
    }

    /// Weighs a port that has no socket and has never answered. The stack's counts are first used
    /// to explain the closed ports, and only what is left of them counts against this one.
    fn weigh_quiet_port(&self, key: ServiceKey, flood: Vec<&'a Sample>) -> Weighed<'a> {
        if key.proto == Proto::TCP.0 {
            let is_dropped = !self.host.has_ipvs() && self.sees_answers(&flood);
            return is_dropped.then_some((Evidence::Refused, flood, f64::MAX));
        }
        let is_elsewhere = |judged: &Judged| {
            let sample = &judged.sample;
            let is_unserved = !has_socket(sample) && !judged.is_answered_by_service();
            sample.proto() == Proto::UDP && is_unserved && sample.packet.dport != key.port
        };
        let elsewhere = packets(&samples(&self.passed, is_elsewhere));
        let left = self.refused_udp() - elsewhere;
        (left >= 0.5 * packets(&flood) && left >= 0.2 * elsewhere).then_some((
            Evidence::Refused,
            flood,
            left,
        ))
    }
}
