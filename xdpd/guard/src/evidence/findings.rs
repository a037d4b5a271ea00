//! Weighs a short window of judged samples, and finds the traffic that there is evidence against.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xdpd_abi::fields::Field;
use xdpd_lists::Prefix;
use xdpd_policy::Proto;

use super::host::{Host, StackCounts};
use super::services::{ServiceKey, ServiceRecord, Services, is_latest_answered};
use super::vector::{Vector, has_socket};
use super::verdict::{Judged, Verdict};
use crate::SECOND;
use crate::packets::sample::{has_senders, heavy_hitters, packets};
use crate::packets::{Sample, Volume};

/// No finding rests on fewer samples than this.
const MIN_SAMPLES: usize = 6;
/// Fewer senders than this may be a transfer whose other direction the guard does not see.
const MANY_SENDERS: usize = 8;
/// A ping flood has at least this many senders in one window. Fewer may be someone's test.
const PING_SENDERS: usize = 24;
/// A one-way tunnel is answered only by its keepalives, which may be 10 s apart.
pub const KEEPALIVE_TIME: u64 = 12 * SECOND;
/// The lowest port that Linux gives to a client's socket.
const FIRST_CLIENT_PORT: u32 = 32_768;
const RST: u32 = 0x04;
const SYN: u32 = 0x02;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    Refused,
    Ignored,
    Forged,
    Overload,
}

impl Evidence {
    pub fn word(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Ignored => "ignored",
            Self::Forged => "forged",
            Self::Overload => "overload",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Refused => "nothing here wants these packets",
            Self::Ignored => "the service answers its other clients, but never these",
            Self::Forged => "these sources do not answer what is sent to them",
            Self::Overload => "more arrives than the destination can take",
        }
    }
}

pub struct Finding<'a> {
    pub destination: Prefix,
    pub vector: Vector,
    pub evidence: Evidence,
    /// The samples that the evidence is about. A few real ones that were lost may be among them.
    pub flood: Vec<&'a Sample>,
    /// An estimate of the flood, per second.
    pub rate: Volume,
    /// Whether the destination itself has said that it refuses this traffic.
    pub was_refused_aloud: bool,
}

/// The packets that passed in a short time, outside established exchanges.
pub struct Window<'a, H> {
    pub passed: Vec<&'a Judged>,
    pub seconds: f64,
    /// All the UDP packets for the host's addresses that passed, in any state.
    pub own_udp: f64,
    pub counts: StackCounts,
    /// The packets that each UDP port's sockets have dropped.
    pub drops: BTreeMap<u32, f64>,
    /// The senders of the first fragments that passed, sorted.
    pub fragment_senders: Vec<u64>,
    pub host: &'a H,
    pub services: &'a Services,
    /// For how long the guard has been watching.
    pub watched_for: u64,
    pub now: u64,
}

fn samples<'a>(group: &[&'a Judged], keeps: impl Fn(&Judged) -> bool) -> Vec<&'a Sample> {
    group.iter().filter(|judged| keeps(judged)).map(|judged| &judged.sample).collect()
}

fn is_refused(judged: &Judged) -> bool {
    judged.verdict == Verdict::Refused
}

impl<'a, H: Host> Window<'a, H> {
    pub fn findings(&self) -> Vec<Finding<'a>> {
        let mut groups = BTreeMap::<_, Vec<&Judged>>::new();
        for &judged in &self.passed {
            if let Some(destination) = judged.sample.dst() {
                groups.entry((destination, judged.vector)).or_default().push(judged);
            }
        }
        groups.retain(|_, group| group.len() >= MIN_SAMPLES);
        self.split_off_quiet_ports(&mut groups);
        let weigh = |(&(destination, vector), group): (&_, &Vec<&'a Judged>)| {
            let (evidence, flood, flood_packets) = self.weigh(destination, vector, group)?;
            let share = (flood_packets / packets(&flood)).min(1.0);
            let rate = Volume::of(&flood) * (share / self.seconds);
            let was_refused_aloud = group.iter().any(|judged| is_refused(judged));
            (flood.len() as f64 * share >= MIN_SAMPLES as f64).then_some(Finding {
                destination,
                vector,
                evidence,
                flood,
                rate,
                was_refused_aloud,
            })
        };
        groups.iter().filter_map(weigh).collect()
    }

    /// A busy port without a socket that never refuses may be redirected. It is weighed by itself.
    fn split_off_quiet_ports(&self, groups: &mut BTreeMap<(Prefix, Vector), Vec<&'a Judged>>) {
        let mut quiet = Vec::new();
        for (&(destination, vector), group) in
            groups.iter_mut().filter(|_| self.host.may_redirect())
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

    /// Returns the evidence against a vector, its samples, and how many of their packets it covers.
    fn weigh(
        &self,
        destination: Prefix,
        vector: Vector,
        group: &[&'a Judged],
    ) -> Option<(Evidence, Vec<&'a Sample>, f64)> {
        let is_own = self.host.is_own(destination);
        let untaken = samples(group, |judged| !judged.is_taken());
        let refused = |flood: Vec<&'a Sample>| Some((Evidence::Refused, flood, f64::MAX));
        // Flow state alone tells only where both directions are seen.
        let is_unasked = |flood: &[&Sample]| {
            is_own
                && (!self.host.may_redirect() || !self.host.has_ipvs() && self.sees_answers(flood))
        };
        match vector {
            Vector::Service { proto, port } => {
                let key = ServiceKey { address: destination, proto, port };
                self.weigh_service(key, group, untaken)
            }
            Vector::ClosedPorts { proto } if proto == Proto::UDP.0 => {
                let by_counters = if is_own { self.refused_udp() } else { 0.0 };
                let aloud = packets(&samples(group, is_refused));
                Some((Evidence::Refused, untaken, by_counters.max(aloud)))
            }
            Vector::ClosedPorts { .. } if is_unasked(&untaken) => refused(untaken),
            Vector::StraySegments => {
                let is_never_data = |sample: &&Sample| {
                    sample.value(Field::TcpFlags).unwrap_or(0) & (RST | SYN) != 0
                };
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
            Vector::OrphanFragments if is_own => {
                // Fragments that overtake their first one are real.
                refused(samples(group, |judged| {
                    self.fragment_senders.binary_search(&judged.sample.sender()).is_err()
                }))
            }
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
            Vector::Pings if is_own => {
                let flood = samples(group, |judged| !judged.sample.is_known);
                has_senders(&flood, PING_SENDERS).then_some((Evidence::Overload, flood, f64::MAX))
            }
            Vector::OtherProtocols if is_own => {
                let flood = vector.signature(destination).select(&untaken);
                // A tunnel has one protocol, so a random mix needs no counter to prove it unwanted.
                let is_random =
                    flood.iter().map(|sample| sample.packet.proto).unique().count() > 16;
                let aloud = packets(&samples(group, is_refused));
                let count =
                    if is_random { f64::MAX } else { self.counts.unknown_protocol.max(aloud) };
                Some((Evidence::Refused, flood, count))
            }
            _ => refused(samples(group, is_refused)),
        }
    }

    /// Asks the routes about a few senders. Silence towards a client proves nothing if its answers
    /// leave by a way that xdpd does not watch.
    fn sees_answers(&self, flood: &[&Sample]) -> bool {
        flood.iter().step_by(flood.len() / 3 + 1).all(|sample| self.host.sees_answers(sample))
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
    ) -> Option<(Evidence, Vec<&'a Sample>, f64)> {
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
            let counts_silence = has_socket && !self.host.has_ipvs() && self.sees_answers(&untaken);
            let is_forged = |judged: &Judged| {
                judged.verdict == Verdict::HalfOpen
                    || judged.verdict == Verdict::Unanswered
                        && counts_silence
                        && !came_while_down(judged)
                        && !self.is_accept_queue_full(key)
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
        if !is_own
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

    /// A known source was answered once, so it may be a tunnel that is waiting for its keepalive.
    fn has_waited(&self, judged: &Judged) -> bool {
        !judged.sample.is_known
            || judged.visit.is_some_and(|visit| visit.age(self.now) > KEEPALIVE_TIME)
    }

    /// Weighs a port that has no socket and has never answered. The stack's counts are first used
    /// to explain the closed ports, and only what is left of them counts against this one.
    fn weigh_quiet_port(
        &self,
        key: ServiceKey,
        flood: Vec<&'a Sample>,
    ) -> Option<(Evidence, Vec<&'a Sample>, f64)> {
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

    /// The share of its packets that a UDP service is losing, by its sockets' drops or by the
    /// answers that known clients miss.
    pub fn loss(&self, key: ServiceKey, group: &[&Judged]) -> f64 {
        self.socket_loss(key).max(self.answer_loss(key, group).unwrap_or(0.0))
    }

    pub fn socket_loss(&self, key: ServiceKey) -> f64 {
        let Some(drops) = self.drops.get(&key.port).filter(|_| self.host.is_own(key.address))
        else {
            return 0.0;
        };
        // One socket may serve several addresses.
        let is_at_port = |judged: &Judged| {
            judged.sample.packet.dport == key.port && judged.sample.proto() == Proto::UDP
        };
        (drops / packets(&samples(&self.passed, is_at_port)).max(1.0)).min(1.0)
    }

    /// `None` unless the service usually answers each packet, and enough known clients show.
    pub fn answer_loss(&self, key: ServiceKey, group: &[&Judged]) -> Option<f64> {
        let record = self
            .services
            .get(key)
            .filter(|record| record.answers(self.now) && !record.is_answering_late(self.now))?;
        let usual = record.usual_answer_share().filter(|&share| share > 0.7)?;
        let known = group.iter().filter_map(|judged| is_latest_answered(judged, self.now));
        let (count, answered) = known.fold((0.0, 0.0), |(count, answered), is_answered| {
            (count + 1.0, answered + f64::from(u8::from(is_answered)))
        });
        (count >= 8.0).then(|| (1.0 - answered / count / usual).max(0.0))
    }

    /// How many unanswered packets are left after allowing for real ones: those that the service
    /// has lost, those that it is slow to answer, and those that it answered until a moment ago.
    fn beyond_real(
        &self,
        record: &ServiceRecord,
        group: &[&Judged],
        unanswered: f64,
        loss: f64,
    ) -> f64 {
        let slow_share = record.slow_share();
        if slow_share > 0.5 {
            return unanswered * record.never_share;
        }
        let taken = samples(group, Judged::is_taken);
        let (count, weight) =
            (taken.len() as f64, packets(&samples(group, |_| true)) / group.len() as f64);
        // Allow for chance, since a heavy loss multiplies any error in the count.
        let at_most = packets(&taken) + weight * (2.0 * count.sqrt() + 1.0);
        let hidden = at_most / ((1.0 - loss) * (1.0 - slow_share)).max(f64::MIN_POSITIVE) - at_most;
        let vanished = record.recent_taken_rate * self.seconds - packets(&taken);
        let has_stalled = 10.0 * packets(&taken) < record.recent_taken_rate * self.seconds;
        unanswered - hidden.max(if has_stalled { vanished } else { 0.0 })
    }
}
