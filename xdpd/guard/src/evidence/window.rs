//! A short window of judged samples, what may be found in it, and the losses that it shows.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xdpd_lists::Prefix;
use xdpd_policy::Proto;

use super::host::{Host, StackCounts};
use super::record::{ServiceKey, ServiceRecord, is_latest_answered};
use super::services::Services;
use super::vector::Vector;
use super::verdict::{Judged, Verdict};
use crate::SECOND;
use crate::packets::sample::{has_senders, packets};
use crate::packets::{Sample, Volume};

/// No finding rests on fewer samples than this.
pub const MIN_SAMPLES: usize = 6;
/// A ping flood has at least this many senders in one window. Fewer may be someone's test.
const PING_SENDERS: usize = 24;
/// A tunnel has one protocol, so a mix of more than this many is a flood.
const MANY_PROTOCOLS: usize = 16;
/// A one-way tunnel is answered only by its keepalives, which may be 10 s apart.
pub const KEEPALIVE_TIME: u64 = 12 * SECOND;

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

/// The evidence against a vector, its samples, and how many of their packets it covers.
pub(super) type Weighed<'a> = Option<(Evidence, Vec<&'a Sample>, f64)>;

/// The packets that passed in a short time, outside established exchanges.
pub struct Window<'a, H> {
    pub passed: Vec<&'a Judged>,
    /// The packets that an operator's own limit has dropped.
    pub limited: Vec<&'a Judged>,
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

pub(super) fn samples<'a>(
    group: &[&'a Judged],
    keeps: impl Fn(&Judged) -> bool,
) -> Vec<&'a Sample> {
    group.iter().filter(|judged| keeps(judged)).map(|judged| &judged.sample).collect()
}

pub(super) fn is_refused(judged: &Judged) -> bool {
    judged.verdict == Verdict::Refused
}

pub(super) fn has_random_protocols(samples: &[&Sample]) -> bool {
    samples.iter().map(|sample| sample.packet.proto).unique().count() > MANY_PROTOCOLS
}

/// A host answers forged pings like real ones, so only the number of strangers tells.
pub(super) fn weigh_pings<'a>(group: &[&'a Judged]) -> Weighed<'a> {
    let flood = samples(group, |judged| !judged.sample.is_known);
    has_senders(&flood, PING_SENDERS).then_some((Evidence::Overload, flood, f64::MAX))
}

impl<'a, H: Host> Window<'a, H> {
    /// Drops the later fragments that have only overtaken their first one, since those are real.
    pub(super) fn orphans(&self, group: &[&'a Judged]) -> Vec<&'a Sample> {
        samples(group, |judged| {
            self.fragment_senders.binary_search(&judged.sample.sender()).is_err()
        })
    }

    /// Asks the routes about a few senders. Silence towards a client proves nothing if its answers
    /// leave by a way that xdpd does not watch.
    pub(super) fn sees_answers(&self, flood: &[&Sample]) -> bool {
        flood.iter().step_by(flood.len() / 3 + 1).all(|sample| self.host.sees_answers(sample))
    }

    /// A known source was answered once, so it may be a tunnel that is waiting for its keepalive.
    pub(super) fn has_waited(&self, judged: &Judged) -> bool {
        !judged.sample.is_known
            || judged.visit.is_some_and(|visit| visit.age(self.now) > KEEPALIVE_TIME)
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
    pub(super) fn beyond_real(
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
