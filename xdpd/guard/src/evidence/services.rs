//! The services that the guard has seen, and how it learns about them. Only packets that were
//! answered count as real, so no flood is learned.

use std::collections::{BTreeMap, VecDeque};

use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::Proto;

use super::host::Host;
use super::paths::{AnswerPath, AnswerPaths};
use super::quiet_ports::QuietPorts;
use super::record::{
    LATE_LOOK_TIME, LateLook, SILENT_AFTER, ServiceKey, ServiceRecord, is_latest_answered,
};
use super::vector::{Vector, has_socket};
use super::verdict::{Judged, Verdict};
use crate::SECOND;
use crate::packets::Sample;

const MAX_SERVICES: usize = 1 << 17;
/// The most ports that count as open only because nothing refuses their packets: at one address,
/// and in all.
const MAX_QUIET_PORTS: usize = 64;
const MAX_ALL_QUIET_PORTS: usize = 1 << 14;
/// The same for the protocols without ports.
const MAX_PROTOCOLS: usize = 4;
const MAX_ALL_PROTOCOLS: usize = 4096;
/// The lowest port that Linux gives to a client's socket.
pub const FIRST_CLIENT_PORT: u32 = 32_768;
/// How long it takes until the routes are asked again about a service that is not seen to answer.
const ROUTE_CHECK_PAUSE: u64 = 60 * SECOND;
/// The real requests that are kept of each service, and of all together.
const MAX_EXAMPLES: usize = 128;
const MAX_ALL_EXAMPLES: usize = 32_768;
/// When there is little room left, a calm service keeps this many, and one with fewer keeps none.
const FEW_EXAMPLES: usize = 16;
const EXAMPLES_PER_STEP: usize = 8;
const FORGOTTEN_AFTER: u64 = 24 * 3600 * SECOND;
const LATE_LOOKS_PER_STEP: usize = 4;
const MAX_LATE_LOOKS: usize = 1024;
/// In seconds: the half-life of the usual rate, and that of the other averages.
const USUAL_HALF_LIFE: f64 = 600.0;
const HALF_LIFE: f64 = 30.0;

#[derive(Default)]
pub struct Services {
    records: BTreeMap<ServiceKey, ServiceRecord>,
    late_looks: VecDeque<LateLook>,
    /// When each protocol without ports last came to an address in a calm time, and was not refused.
    protocols: BTreeMap<(Prefix, u32), u64>,
    pub(crate) paths: AnswerPaths,
    pub(super) quiet_ports_behind: QuietPorts,
    started_at: Option<u64>,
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

    /// The services at an address, or at all the addresses of a prefix.
    pub fn inside(&self, prefix: Prefix) -> impl Iterator<Item = (&ServiceKey, &ServiceRecord)> {
        let key = |address, number| ServiceKey { address, proto: number, port: number };
        self.records.range(key(prefix, 0)..=key(prefix.last_host(), u32::MAX))
    }

    /// The same for one protocol and port.
    pub fn like(&self, wanted: ServiceKey) -> impl Iterator<Item = (&ServiceKey, &ServiceRecord)> {
        self.inside(wanted.address).filter(move |(key, _)| key.vector() == wanted.vector())
    }

    /// The ports there that take packets, as far as the guard has seen.
    pub fn open_ports(&self, prefix: Prefix, proto: u32, now: u64) -> impl Iterator<Item = u32> {
        let open = self
            .inside(prefix)
            .filter(move |(key, record)| key.proto == proto && record.is_open(now));
        open.map(|(key, _)| key.port)
    }

    /// The protocols without ports that something there takes, such as GRE.
    pub fn protocols_in_use(&self, prefix: Prefix) -> impl Iterator<Item = u32> {
        self.protocols.range((prefix, 0)..=(prefix.last_host(), u32::MAX)).map(|(key, _)| key.1)
    }

    /// Whether a service's answers take a way that xdpd does not see.
    pub fn are_answers_unseen(&self, key: ServiceKey, now: u64) -> bool {
        let leaves_unwatched = |record: &ServiceRecord| {
            !record.answers(now) && matches!(record.route, Some((_, false)))
        };
        self.paths.of(key.address) == AnswerPath::Unseen
            || self.get(key).is_some_and(leaves_unwatched)
    }

    fn note_protocol(&mut self, address: Prefix, judged: &Judged, is_calm: bool, now: u64) {
        let key = (address, judged.sample.packet.proto);
        let has_room = self.protocols.len() < MAX_ALL_PROTOCOLS
            && self.protocols_in_use(address).count() < MAX_PROTOCOLS;
        if judged.verdict == Verdict::Refused {
            self.protocols.remove(&key);
        } else if self.protocols.contains_key(&key) || is_calm && has_room {
            self.protocols.insert(key, now);
        }
    }

    /// Notes what a sample shows about the way that its destination's answers take.
    fn note_path(&mut self, key: ServiceKey, judged: &Judged, now: u64) {
        let is_unseen = self.paths.note_packet(key.address, judged, now);
        if is_unseen && key.port < FIRST_CLIENT_PORT && self.records.len() < MAX_SERVICES {
            let record = self
                .records
                .entry(key)
                .or_insert_with(|| ServiceRecord { created_at: now, ..ServiceRecord::default() });
            (record.active_at, record.socket_at) = (now, Some(now));
        }
    }

    /// Whether a port on another host takes a packet that it does not answer.
    fn may_take_quietly(
        &mut self,
        key: ServiceKey,
        judged: &Judged,
        is_calm: bool,
        now: u64,
    ) -> bool {
        let ports = &mut self.quiet_ports_behind;
        if key.proto != Proto::UDP.0
            || judged.verdict != Verdict::Unanswered
            || ports.has_refused(key, now)
        {
            return false;
        }
        let is_just_started = now - *self.started_at.get_or_insert(now) < SECOND;
        let is_real = judged.sample.is_known && is_steady(judged, true, now);
        is_real
            || is_calm
                && !Vector::looks_reflected(&judged.sample)
                && ports.note_use(key, is_just_started, now)
    }

    /// Notes what a sample shows about its port, and then sets its vector.
    pub fn sort(&mut self, judged: &mut Judged, host: &impl Host, is_calm: bool, now: u64) {
        let Some(key) = ServiceKey::of(&judged.sample) else { return };
        let is_own = host.is_own(key.address);
        if !is_own || host.has_ipvs() {
            self.note_path(key, judged, now);
        }
        if judged.vector == Vector::OtherProtocols {
            self.note_protocol(key.address, judged, is_calm, now);
        }
        if !matches!(judged.vector, Vector::ClosedPorts { .. }) {
            return;
        }
        if !is_own && judged.verdict == Verdict::Refused && key.proto == Proto::UDP.0 {
            self.quiet_ports_behind.note_refusal(key, now);
        }
        let sample = &judged.sample;
        let answers = judged.is_answered_by_service()
            || judged.verdict == Verdict::HalfOpen
            || sample.is_served;
        let is_served =
            answers || has_socket(sample) || judged.is_taken() && (!is_own || host.may_redirect());
        let is_new = !self.records.contains_key(&key);
        if is_new && self.records.len() < MAX_SERVICES {
            let is_quiet = !is_served
                && self.quiet_ports < MAX_ALL_QUIET_PORTS
                && match is_own {
                    true => may_be_redirected(judged, host, is_calm, now),
                    false => self.may_take_quietly(key, judged, is_calm, now),
                }
                && self.inside(key.address).filter(|(_, record)| record.is_quiet()).count()
                    < MAX_QUIET_PORTS;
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
            } else if is_new || is_served || record.is_open(now) {
                record.active_at = now;
            }
            if !record.answers(now)
                && record.route.is_none_or(|(time, _)| now - time > ROUTE_CHECK_PAUSE)
            {
                record.route = Some((now, host.sees_answers(sample)));
            }
            is_port_open |= record.is_open(now);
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
        self.started_at.get_or_insert(now);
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
        let has_many_examples = self.examples >= MAX_ALL_EXAMPLES * 7 / 8;
        self.protocols.retain(|_, time| now - *time < SILENT_AFTER);
        self.paths.forget_old_signs(now);
        (self.examples, self.quiet_ports) = (0, 0);
        self.records.retain(|key, record| {
            record.peak_rate = record.peak_rate.max(std::mem::take(&mut record.current) / seconds);
            record.recent_taken_rate *= quick;
            if is_calm(key.address) {
                record.usual = [record.usual[0] * slow, record.usual[1] * slow + seconds];
                record.usual_untaken *= slow;
                record.usual_answers = record.usual_answers.map(|count| count * slow);
                if has_many_examples {
                    record.examples.truncate(if record.examples.len() < FEW_EXAMPLES {
                        0
                    } else {
                        FEW_EXAMPLES
                    });
                    record.examples.shrink_to_fit();
                }
            }
            [record.prompt, record.late] = [record.prompt, record.late].map(|count| count * quick);
            let lifetime = match record.is_quiet() || is_crowded {
                true => SILENT_AFTER,
                false => FORGOTTEN_AFTER,
            };
            let is_kept = record.active_at != 0 && now - record.active_at < lifetime;
            self.examples += usize::from(is_kept) * record.examples.len();
            self.quiet_ports += usize::from(is_kept && record.is_quiet());
            is_kept
        });
    }
}

/// Whether a client keeps sending. During a flood it has to do so at a good rate.
fn is_steady(judged: &Judged, is_calm: bool, now: u64) -> bool {
    const STEADY_LEVEL: u64 = 5;
    judged
        .visit
        .is_some_and(|visit| visit.admitted() >= 2 && (is_calm || visit.level(now) >= STEADY_LEVEL))
}

/// Whether a packet that has no socket and gets no answer may still be taken by something, as when
/// NAT leads a port to a syslog server. During a flood at closed ports, it takes a steady sender.
fn may_be_redirected(judged: &Judged, host: &impl Host, is_calm: bool, now: u64) -> bool {
    judged.verdict == Verdict::Unanswered
        && host.may_redirect()
        && match judged.sample.proto() == Proto::TCP {
            true => host.has_ipvs() && is_calm,
            false => is_steady(judged, is_calm, now),
        }
}
