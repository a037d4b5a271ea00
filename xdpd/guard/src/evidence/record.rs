//! What the guard remembers of one service: whether it answers, how soon, and its real requests.

use xdpd_abi::context::Address;
use xdpd_abi::sources::{Memory, Service};
use xdpd_lists::Prefix;

use super::vector::Vector;
use super::verdict::Judged;
use crate::SECOND;
use crate::packets::Sample;

/// A service that has answered nobody for this long is silent.
pub(super) const SILENT_AFTER: u64 = 600 * SECOND;
/// A port that has lost its socket counts as restarting for this long.
const RESTART_TIME: u64 = 180 * SECOND;
/// How long an unanswered packet is looked at again, in case its service is just slow.
pub(super) const LATE_LOOK_TIME: u64 = 3 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceKey {
    pub address: Prefix,
    pub proto: u32,
    pub port: u32,
}

impl ServiceKey {
    pub fn of(sample: &Sample) -> Option<Self> {
        Some(Self { address: sample.dst()?, proto: sample.packet.proto, port: sample.packet.dport })
    }

    /// `None` if the vector is not for one service.
    pub fn at(address: Prefix, vector: Vector) -> Option<Self> {
        let Vector::Service { proto, port } = vector else { return None };
        Some(Self { address, proto, port })
    }

    /// Its key in the memory of sources.
    pub fn in_memory(self, memory: &impl Memory) -> Service {
        let bits = self.address.bits();
        Service::of(
            memory,
            Address { high: (bits >> 64) as u64, low: bits as u64 },
            self.proto,
            self.port,
        )
    }

    pub fn vector(self) -> Vector {
        Vector::Service { proto: self.proto, port: self.port }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ServiceRecord {
    pub(super) active_at: u64,
    pub(super) answered_at: Option<u64>,
    pub(super) socket_at: Option<u64>,
    pub(super) created_at: u64,
    /// When its latest run of refusals began, and when it last refused a packet.
    pub(super) refusals: Option<(u64, u64)>,
    /// Since when it has been seen to answer from its own port, without a long silence.
    pub(super) answers_since: Option<u64>,
    /// Requests that it has answered, preferably each client's first.
    pub(crate) examples: Vec<Sample>,
    /// The highest rate of answered packets, fading.
    pub(crate) recent_taken_rate: f64,
    /// Fading counts of the clients' first packets that were answered at once, and only later.
    pub(super) prompt: f64,
    pub(super) late: f64,
    /// How many late looks it has had, and a bit for each of the latest that was answered.
    pub(super) looks: u32,
    pub(super) answered_looks: u64,
    pub(super) answered_late_at: u64,
    /// When it last went from answering at once to answering late.
    pub(crate) slowed_at: Option<u64>,
    /// Of the latest late looks, the share that was never answered.
    pub(crate) never_share: f64,
    /// Fading counts of known clients' packets in calm times: all, and those that got an answer.
    pub(super) usual_answers: [f64; 2],
    /// Fading sums of packets and seconds in calm times.
    pub(super) usual: [f64; 2],
    /// The same for the packets that had no answer.
    pub(super) usual_untaken: f64,
    /// The packets since the peak was last compared.
    pub(super) current: f64,
    pub peak_rate: f64,
    /// When the routes were last asked about a client, and whether its answers would be seen.
    pub(super) route: Option<(u64, bool)>,
}

impl ServiceRecord {
    pub fn answers(&self, now: u64) -> bool {
        self.answered_at.is_some_and(|time| now - time < SILENT_AFTER)
    }

    pub(super) fn is_open(&self, now: u64) -> bool {
        self.active_at != 0 && (self.has_served_lately(now) || now - self.active_at < SILENT_AFTER)
    }

    /// Whether the service answers its other clients. If the only sign of that is the flow table,
    /// a slow service first gets time to answer one of the sampled packets.
    pub(crate) fn answers_others(&self, now: u64) -> bool {
        self.answers(now)
            && (self.prompt + self.late > 0.0
                || self.answers_since.is_some_and(|since| now - since > LATE_LOOK_TIME / 2))
    }

    pub(crate) fn has_served_lately(&self, now: u64) -> bool {
        self.answered_at.max(self.socket_at).is_some_and(|time| now - time < RESTART_TIME)
    }

    pub(crate) fn had_socket_lately(&self, now: u64) -> bool {
        self.socket_at.is_some_and(|time| now - time < RESTART_TIME)
    }

    /// In a rush, four late answers in a row outweigh all the prompt ones before them.
    pub(super) fn note_late_answer(&mut self, look: &LateLook, now: u64) {
        (self.answered_looks, self.answered_late_at) = (self.answered_looks | look.bit, now);
        let run = (0..4).fold(0, |run, back| run | look.bit.rotate_right(back));
        if look.were_most_waiting && self.answered_looks & run == run && self.slow_share() <= 0.5 {
            (self.prompt, self.never_share, self.slowed_at) = (0.0, 0.0, Some(now));
        }
    }

    /// Whether the answers that are missing at the first look have mostly been coming later.
    pub(crate) fn is_answering_late(&self, now: u64) -> bool {
        let latest = self.answered_looks.rotate_right(self.looks.wrapping_add(1) % 64) >> 32;
        now - self.answered_late_at < LATE_LOOK_TIME / 2 && latest.count_ones() >= 10
    }

    /// Whether it has never answered, but has been taking packets for a while.
    pub(crate) fn is_long_quiet(&self) -> bool {
        self.is_quiet()
            && self.refusals.is_none()
            && self.active_at > self.created_at + LATE_LOOK_TIME
    }

    pub(super) fn note_refusal(&mut self, now: u64) {
        // Such a port was open, so now it is restarting.
        if self.is_long_quiet() {
            self.socket_at = Some(now);
        }
        let run = self.refusals.filter(|&(_, last)| now - last < RESTART_TIME);
        self.refusals = Some((run.map_or(now, |(first, _)| first), now));
    }

    /// Whether it has begun to refuse packets within the last second.
    pub(crate) fn has_just_gone_down(&self, now: u64) -> bool {
        self.refusals.is_some_and(|(first, _)| now - first < SECOND)
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.answered_at.or(self.socket_at).is_none()
    }

    /// The share of the answered packets whose answer came after the first look.
    pub(crate) fn slow_share(&self) -> f64 {
        self.late / (self.late + self.prompt).max(f64::MIN_POSITIVE)
    }

    /// The share of known clients' packets that usually get an answer, once that is known.
    pub(crate) fn usual_answer_share(&self) -> Option<f64> {
        let [all, answered] = self.usual_answers;
        (all >= 50.0).then(|| answered / all)
    }

    /// The packets a second that go unanswered in calm times, once there has been such a time.
    pub(crate) fn usual_untaken_rate(&self) -> Option<f64> {
        (self.usual[1] > 0.9).then(|| self.usual_untaken / self.usual[1])
    }

    pub fn usual_rate(&self) -> f64 {
        self.usual[0] / self.usual[1].max(1.0)
    }
}

/// Whether a known client's latest packet has had its answer. `None` for any other client.
pub fn is_latest_answered(judged: &Judged, now: u64) -> Option<bool> {
    let visit = judged.visit.filter(|_| judged.sample.is_known)?;
    Some(visit.time_since_answer(now).is_some_and(|since| since <= visit.idle_time(now)))
}

/// A packet without an answer, which is looked at again in case its service is just slow.
pub(super) struct LateLook {
    pub(super) sample: Sample,
    pub(super) since: u64,
    pub(super) was_calm: bool,
    /// Its bit in the service's record.
    pub(super) bit: u64,
    /// Whether most new clients were waiting, and not just this one.
    pub(super) were_most_waiting: bool,
}
