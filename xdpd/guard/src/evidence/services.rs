//! What the guard remembers of each service: whether it answers, how soon, and what its real
//! requests look like. Only packets that were answered count as real, so no flood is learned.

use std::collections::{BTreeMap, VecDeque};

use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::Proto;

use super::host::Host;
use super::vector::{Vector, has_socket};
use super::verdict::{Judged, Verdict};
use crate::SECOND;
use crate::packets::Sample;

const MAX_SERVICES: usize = 4096;
/// The most ports that count as open only because nothing refuses their packets.
const MAX_QUIET_PORTS: usize = 64;
const MAX_PROTOCOLS: usize = 4;
/// The real requests that are kept of each service, and of all together.
const MAX_EXAMPLES: usize = 128;
const MAX_ALL_EXAMPLES: usize = 32_768;
const EXAMPLES_PER_STEP: usize = 8;
const FORGOTTEN_AFTER: u64 = 24 * 3600 * SECOND;
/// A service that has answered nobody for this long is silent.
const SILENT_AFTER: u64 = 600 * SECOND;
/// A port that has lost its socket counts as restarting for this long.
const RESTART_TIME: u64 = 180 * SECOND;
/// How long an unanswered packet is looked at again, in case its service is just slow.
const LATE_LOOK_TIME: u64 = 3 * SECOND;
const LATE_LOOKS_PER_STEP: usize = 4;
const MAX_LATE_LOOKS: usize = 1024;
/// In seconds: the half-life of the usual rate, and that of the other averages.
const USUAL_HALF_LIFE: f64 = 600.0;
const HALF_LIFE: f64 = 30.0;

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

    pub fn vector(self) -> Vector {
        Vector::Service { proto: self.proto, port: self.port }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ServiceRecord {
    active_at: u64,
    answered_at: Option<u64>,
    socket_at: Option<u64>,
    created_at: u64,
    /// When its latest run of refusals began, and when it last refused a packet.
    refusals: Option<(u64, u64)>,
    /// Since when it has been seen to answer from its own port, without a long silence.
    answers_since: Option<u64>,
    /// Requests that it has answered, preferably each client's first.
    pub(crate) examples: Vec<Sample>,
    /// The highest rate of answered packets, fading.
    pub(crate) recent_taken_rate: f64,
    /// Fading counts of the clients' first packets that were answered at once, and only later.
    prompt: f64,
    late: f64,
    /// How many late looks it has had, and a bit for each of the latest that was answered.
    looks: u32,
    answered_looks: u64,
    answered_late_at: u64,
    /// When it last went from answering at once to answering late.
    pub(crate) slowed_at: Option<u64>,
    /// Of the latest late looks, the share that was never answered.
    pub(crate) never_share: f64,
    /// Fading counts of known clients' packets in calm times: all, and those that got an answer.
    usual_answers: [f64; 2],
    /// Fading sums of packets and seconds in calm times.
    usual: [f64; 2],
    /// The same for the packets that had no answer.
    usual_untaken: f64,
    /// The packets since the peak was last compared.
    current: f64,
    pub peak_rate: f64,
}

impl ServiceRecord {
    pub fn answers(&self, now: u64) -> bool {
        self.answered_at.is_some_and(|time| now - time < SILENT_AFTER)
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
    fn note_late_answer(&mut self, look: &LateLook, now: u64) {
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

    fn note_refusal(&mut self, now: u64) {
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

    fn is_quiet(&self) -> bool {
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

struct LateLook {
    sample: Sample,
    since: u64,
    was_calm: bool,
    /// Its bit in the service's record.
    bit: u64,
    /// Whether most new clients were waiting, and not just this one.
    were_most_waiting: bool,
}

#[derive(Default)]
pub struct Services {
    records: BTreeMap<ServiceKey, ServiceRecord>,
    late_looks: VecDeque<LateLook>,
    /// When each protocol without ports last came in a calm time, and was not refused.
    protocols: BTreeMap<u32, u64>,
    examples: usize,
    quiet_ports: usize,
    /// The seconds since the averages last faded.
    unfaded: f64,
    steps: usize,
}

impl Services {
    pub fn get(&self, key: ServiceKey) -> Option<&ServiceRecord> {
        self.records.get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ServiceKey, &ServiceRecord)> {
        self.records.iter()
    }

    pub fn examples(&self) -> usize {
        self.examples
    }

    /// The ports at an address that take packets, as far as the guard has seen.
    pub fn open_ports(&self, address: Prefix, proto: u32, now: u64) -> impl Iterator<Item = u32> {
        let key = |port| ServiceKey { address, proto, port };
        let own = self.records.range(key(0)..=key(u32::MAX));
        own.filter(move |(_, record)| is_open(record, now)).map(|(key, _)| key.port)
    }

    /// The protocols without ports that something here takes, such as GRE.
    pub fn protocols_in_use(&self, now: u64) -> impl Iterator<Item = u32> {
        let in_use = self.protocols.iter().filter(move |&(_, time)| now - time < SILENT_AFTER);
        in_use.map(|(&proto, _)| proto)
    }

    fn note_protocol(&mut self, judged: &Judged, is_calm: bool, now: u64) {
        let proto = judged.sample.packet.proto;
        self.protocols.retain(|_, time| now - *time < SILENT_AFTER);
        if judged.verdict == Verdict::Refused {
            self.protocols.remove(&proto);
        } else if self.protocols.contains_key(&proto)
            || is_calm && self.protocols.len() < MAX_PROTOCOLS
        {
            self.protocols.insert(proto, now);
        }
    }

    /// Notes what a sample shows about its port, and then sets its vector.
    pub fn sort(&mut self, judged: &mut Judged, host: &impl Host, is_calm: bool, now: u64) {
        if judged.vector == Vector::OtherProtocols {
            self.note_protocol(judged, is_calm, now);
        }
        let (Vector::ClosedPorts { .. }, Some(key)) =
            (judged.vector, ServiceKey::of(&judged.sample))
        else {
            return;
        };
        let sample = &judged.sample;
        let answers = judged.is_answered_by_service()
            || judged.verdict == Verdict::HalfOpen
            || sample.is_served;
        let is_served = answers || has_socket(sample) || judged.is_taken() && host.may_redirect();
        let is_new = !self.records.contains_key(&key);
        if is_new && self.records.len() < MAX_SERVICES {
            let is_quiet = !is_served
                && self.quiet_ports < MAX_QUIET_PORTS
                && may_be_redirected(judged, host, is_calm, now);
            if is_served || is_quiet {
                self.quiet_ports += usize::from(is_quiet);
                self.records
                    .insert(key, ServiceRecord { created_at: now, ..ServiceRecord::default() });
            }
        }
        let mut is_port_open = is_served;
        if let Some(record) = self.records.get_mut(&key) {
            if answers {
                record.answers_since =
                    record.answers_since.filter(|_| record.answers(now)).or(Some(now));
                record.answered_at = Some(now);
            }
            record.socket_at = has_socket(sample).then_some(now).or(record.socket_at);
            if judged.verdict == Verdict::Refused {
                record.note_refusal(now);
            }
            if judged.verdict == Verdict::Refused && !record.has_served_lately(now) {
                record.active_at = 0;
            } else if is_new || is_served || is_open(record, now) {
                record.active_at = now;
            }
            is_port_open |= is_open(record, now);
        }
        judged.vector = match Vector::looks_reflected(sample) && !judged.is_taken() {
            true => Vector::Reflection,
            false => Vector::of(sample, is_port_open),
        };
    }

    /// Learns from one step's packets for a service that passed.
    pub fn learn(
        &mut self,
        key: ServiceKey,
        passed: &[&Judged],
        seconds: f64,
        is_calm: bool,
        now: u64,
    ) {
        let Some(record) = self.records.get_mut(&key) else { return };
        let weight = |judged: &&Judged| judged.sample.weight;
        let taken = || passed.iter().copied().filter(|judged| judged.is_taken());
        let taken_packets: f64 = taken().map(|judged| weight(&judged)).sum();
        let fresh = || passed.iter().copied().filter(|judged| judged.is_fresh(now));
        record.prompt +=
            fresh().filter(|judged| judged.is_taken()).map(|judged| weight(&judged)).sum::<f64>();
        record.recent_taken_rate = record.recent_taken_rate.max(taken_packets / seconds.max(0.1));
        if is_calm {
            record.usual_untaken += passed.iter().map(weight).sum::<f64>() - taken_packets;
            // The start of a flood comes before its attack, and must not count as usual.
            record.usual[0] += match record.answers(now) {
                true => taken_packets,
                false => passed.iter().map(weight).sum(),
            };
            for is_answered in passed.iter().filter_map(|judged| is_latest_answered(judged, now)) {
                record.usual_answers[0] += 1.0;
                record.usual_answers[1] += f64::from(u8::from(is_answered));
            }
        }
        // A rule that drops must spare strangers, and a protocol's first packet may be special.
        let firsts = taken().filter(|judged| !judged.sample.is_known).take(EXAMPLES_PER_STEP);
        for (number, judged) in firsts.chain(taken().take(1)).enumerate() {
            if record.examples.len() < MAX_EXAMPLES && self.examples < MAX_ALL_EXAMPLES {
                record.examples.push(judged.sample);
                self.examples += 1;
            } else if !record.examples.is_empty() {
                // Known clients' packets keep to the first quarter, so they cannot crowd out the rest.
                let room =
                    record.examples.len().div_ceil(if judged.sample.is_known { 4 } else { 1 });
                record.examples[(self.steps * (EXAMPLES_PER_STEP + 1) + number) % room] =
                    judged.sample;
            }
        }
        let waiting =
            || fresh().filter(|judged| !judged.is_taken() && (is_calm || !judged.has_retried()));
        let were_most_waiting = 2 * waiting().count() > fresh().count();
        let chosen = waiting().take(LATE_LOOKS_PER_STEP).count().max(1) as f64;
        let weight = waiting().map(|judged| weight(&judged)).sum::<f64>() / chosen;
        for judged in
            waiting().take(LATE_LOOKS_PER_STEP.min(MAX_LATE_LOOKS - self.late_looks.len()))
        {
            record.looks = record.looks.wrapping_add(1);
            let bit = 1 << (record.looks % 64);
            record.answered_looks &= !bit;
            let sample = Sample { weight, ..judged.sample };
            self.late_looks.push_back(LateLook {
                sample,
                since: now,
                was_calm: is_calm,
                bit,
                were_most_waiting,
            });
        }
    }

    /// For samples that have waited so long that no answer can still be on its way.
    pub fn take_answers_as_prompt(&mut self) {
        self.records.values_mut().for_each(|record| record.prompt += record.recent_taken_rate);
    }

    /// Counts packets towards a service's peak rate, whether they passed or not.
    pub fn count(&mut self, sample: &Sample) {
        if let Some(record) = ServiceKey::of(sample).and_then(|key| self.records.get_mut(&key)) {
            record.current += sample.weight;
        }
    }

    /// Looks again at packets that had no answer, and lets the averages fade. `is_calm` says
    /// whether an address is free of attacks.
    pub fn step(
        &mut self,
        memory: &impl Memory,
        seconds: f64,
        is_calm: impl Fn(Prefix) -> bool,
        now: u64,
    ) {
        self.steps += 1;
        self.late_looks.retain(|look| {
            let judged = Judged::of(memory, look.sample, now);
            let record = ServiceKey::of(&look.sample).and_then(|key| self.records.get_mut(&key));
            // Where packets are being lost, an answer after a second try says nothing of the first.
            let Some(record) = record.filter(|_| look.was_calm || !judged.has_retried()) else {
                return false;
            };
            if !judged.is_taken() && now - look.since < LATE_LOOK_TIME {
                return true;
            }
            record.late += if judged.is_taken() { look.sample.weight } else { 0.0 };
            if judged.is_taken() {
                record.note_late_answer(look, now);
            }
            record.never_share +=
                (f64::from(u8::from(!judged.is_taken())) - record.never_share) / 8.0;
            false
        });
        self.unfaded += seconds;
        if self.unfaded >= 1.0 {
            self.fade(is_calm, now);
        }
    }

    fn fade(&mut self, is_calm: impl Fn(Prefix) -> bool, now: u64) {
        let seconds = std::mem::take(&mut self.unfaded);
        let [slow, quick] = [USUAL_HALF_LIFE, HALF_LIFE].map(|life| 0.5_f64.powf(seconds / life));
        let is_crowded = self.records.len() >= MAX_SERVICES * 7 / 8;
        self.records.retain(|key, record| {
            record.peak_rate = record.peak_rate.max(std::mem::take(&mut record.current) / seconds);
            record.recent_taken_rate *= quick;
            if is_calm(key.address) {
                record.usual = [record.usual[0] * slow, record.usual[1] * slow + seconds];
                record.usual_untaken *= slow;
                record.usual_answers = record.usual_answers.map(|count| count * slow);
            }
            [record.prompt, record.late] = [record.prompt, record.late].map(|count| count * quick);
            let lifetime = match record.is_quiet() || is_crowded {
                true => SILENT_AFTER,
                false => FORGOTTEN_AFTER,
            };
            record.active_at != 0 && now - record.active_at < lifetime
        });
        self.examples = self.records.values().map(|record| record.examples.len()).sum();
        self.quiet_ports = self.records.values().filter(|record| record.is_quiet()).count();
    }
}

fn is_open(record: &ServiceRecord, now: u64) -> bool {
    record.active_at != 0
        && (record.has_served_lately(now) || now - record.active_at < SILENT_AFTER)
}

/// Whether a packet that has no socket and gets no answer may still be taken by something, as when
/// NAT leads a port to a syslog server. During a flood at closed ports, it takes a steady sender.
fn may_be_redirected(judged: &Judged, host: &impl Host, is_calm: bool, now: u64) -> bool {
    const STEADY_LEVEL: u64 = 5;
    let is_steady = |visit: xdpd_abi::sources::visits::Visit| {
        visit.admitted() >= 2 && (is_calm || visit.level(now) >= STEADY_LEVEL)
    };
    judged.verdict == Verdict::Unanswered
        && host.may_redirect()
        && match judged.sample.proto() == Proto::TCP {
            true => host.has_ipvs() && is_calm,
            false => judged.visit.is_some_and(is_steady),
        }
}
