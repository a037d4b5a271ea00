//! Advises an operator: the guard's own reasoning on one window, and guesses where that finds nothing.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::{Proto, Threshold};

use crate::evidence::{
    Evidence, Host, Judged, Services, StackCounts, Vector, Window, is_watched, look_up_source,
};
use crate::measures::{Layer, Measure, Remedy, Situation};
use crate::packets::sample::{has_senders, heavy_hitters, packets, share};
use crate::packets::{Sample, Signature, Volume};

const MAX_SUGGESTIONS: usize = 6;
const MIN_SAMPLES: usize = 20;
/// Traffic with a smaller share of all that passes gets no suggestion.
const MIN_SHARE: f64 = 0.03;
/// Shares of the threshold: for a suggestion that has evidence, and for a guess.
const MIN_PROVED: f64 = 0.0025;
const MIN_GUESSED: f64 = 0.05;
const ALL_FIELDS: &[Field] = {
    use Field::*;
    &[Length, HopLimit, Fragment, Sport, Dport, TcpFlags, TcpWindow, IcmpType, Payload]
};

pub struct Suggestion {
    pub measure: Measure,
    /// False if the traffic merely stands out, and may be real.
    pub has_evidence: bool,
    /// The traffic that this suggestion matches and no earlier one does.
    pub volume: Volume,
    /// The packets among those that show signs of being real.
    pub real_packets: f64,
}

#[derive(Default)]
pub struct Advice {
    /// In the order in which to add the rules.
    pub suggestions: Vec<Suggestion>,
    /// Traffic over the threshold for which there is no suggestion: its matches, and its volume.
    pub busy: Vec<(Signature, Volume)>,
}

/// Advises on the packets that passed one interface in `seconds`.
///
/// `memory` is the memory of sources and the time, if there is such a memory. Without it, nothing
/// is known of answers. A capture file has no `threshold`, since its rate is not known.
pub fn advise<H: Host, M: Memory>(
    passed: &[&Sample],
    seconds: f64,
    threshold: Option<&Threshold>,
    (host, counts): (&H, StackCounts),
    memory: Option<(&M, u64)>,
) -> Advice {
    let now = memory.map_or(1, |(_, now)| now);
    let (judged, services) = judge(passed, seconds, host, memory, now);
    let is_own_udp = |sample: &&Sample| {
        sample.proto() == Proto::UDP && sample.dst().is_some_and(|address| host.is_own(address))
    };
    let firsts = passed.iter().filter(|sample| sample.is_first_fragment());
    let window = Window {
        passed: judged.iter().collect(),
        limited: Vec::new(),
        seconds,
        own_udp: packets(&passed.iter().copied().filter(is_own_udp).collect_vec()),
        counts,
        drops: BTreeMap::new(),
        fragment_senders: firsts.map(|sample| sample.sender()).sorted().collect(),
        host,
        services: &services,
        watched_for: 0,
        now,
    };
    let mut findings = window.findings();
    // Without the memory every request would look unanswered.
    findings.retain(|finding| {
        memory.is_some() || !matches!(finding.evidence, Evidence::Ignored | Evidence::Forged)
    });
    // And nothing would be known of what another host has asked for, or takes.
    findings.retain(|finding| memory.is_some() || host.is_own(finding.destination));
    let threshold_packets = threshold.and_then(Threshold::packets_per_second).unwrap_or(20_000.0);
    let situation = Situation {
        host,
        services: &services,
        in_force: Vec::new(),
        threshold_packets,
        is_large: true,
        now,
    };
    let by_size = findings.iter().sorted_by(|a, b| b.rate.packets().total_cmp(&a.rate.packets()));
    let proved = by_size.flat_map(|finding| situation.answer(finding)).collect_vec();

    let mut adviser = Adviser {
        left: judged.iter().collect(),
        all: Volume::of(passed),
        seconds,
        threshold,
        advice: Advice::default(),
    };
    for measure in proved {
        // `known` would start the memory of sources, which is too much for one rule that drops.
        let keeps_known = memory.is_some() || !measure.remedy.drops();
        let signature =
            if keeps_known { measure.signature } else { measure.signature.without(Field::Known) };
        adviser.offer(Measure { signature, ..measure }, true);
    }
    // A guess takes the largest part of a group, and may leave enough for another.
    let mut has_offered = true;
    while std::mem::take(&mut has_offered) {
        for ((address, vector), group) in groups(&adviser.left) {
            let guess = guess(address, vector, &group, passed, host, threshold.is_some());
            has_offered |=
                guess.is_some_and(|(measure, is_proved)| adviser.offer(measure, is_proved));
        }
    }
    for ((address, vector), group) in groups(&adviser.left) {
        let volume = Volume::of(&group.iter().map(|judged| &judged.sample).collect_vec());
        if threshold.is_some_and(|threshold| (volume / seconds).load(threshold) >= 0.9) {
            adviser.advice.busy.push((vector.signature(address).without(Field::State), volume));
        }
    }
    adviser.offer_for_later_fragments(passed);
    adviser.advice
}

fn judge<M: Memory>(
    passed: &[&Sample],
    seconds: f64,
    host: &impl Host,
    memory: Option<(&M, u64)>,
    now: u64,
) -> (Vec<Judged>, Services) {
    let mut services = Services::default();
    let established = passed.iter().filter(|sample| sample.state == State::Established);
    established
        .filter_map(|sample| sample.dst())
        .for_each(|address| services.paths.note_answer(address, now));
    let unsolicited = passed.iter().filter(|sample| is_watched(sample) && sample.is_unsolicited());
    let judge = |&&sample: &&Sample| {
        let mut judged = match memory {
            Some((memory, now)) => Judged::of(
                memory,
                Sample { is_known: look_up_source(memory, &sample, now), ..sample },
                now,
            ),
            None => Judged::unanswered(sample),
        };
        services.sort(&mut judged, host, false, now);
        judged
    };
    let judged = unsolicited.map(judge).collect_vec();
    let by_service =
        judged.iter().into_group_map_by(|judged| crate::ServiceKey::of(&judged.sample));
    for (key, group) in by_service.into_iter().filter_map(|(key, group)| Some((key?, group))) {
        // In slices, since a service keeps only a few examples from each.
        let slices = group.chunks(group.len().div_ceil(16));
        slices.for_each(|slice| services.learn(key, slice, seconds, false, now));
    }
    services.take_answers_as_prompt();
    (judged, services)
}

/// Groups samples by destination and vector, the largest first.
fn groups<'a>(samples: &[&'a Judged]) -> Vec<((Prefix, Vector), Vec<&'a Judged>)> {
    let keyed =
        samples.iter().filter_map(|&judged| Some(((judged.sample.dst()?, judged.vector), judged)));
    keyed
        .into_group_map()
        .into_iter()
        .sorted_by_key(|(key, group)| (usize::MAX - group.len(), *key))
        .collect()
}

/// Proposes a rule for traffic that there is no evidence against, if it has something in common.
fn guess(
    address: Prefix,
    vector: Vector,
    group: &[&Judged],
    passed: &[&Sample],
    host: &impl Host,
    is_live: bool,
) -> Option<(Measure, bool)> {
    let samples = group.iter().map(|judged| &judged.sample).collect_vec();
    let whole = vector.signature(address);
    let measure = |remedy, evidence, signature| Measure {
        vector,
        layer: Layer::Base,
        remedy,
        evidence,
        signature,
    };
    let is_syn = samples[0].is(Packet::TCP) && vector != Vector::StraySegments;
    if is_live && is_syn && samples.iter().all(|sample| sample.state == State::Listening) {
        // Few of the ACKs that end a handshake are sampled during a download, so allow for chance.
        let ends = passed.iter().copied().filter(|sample| sample.ends_handshake).collect_vec();
        let coarsest = passed.iter().map(|sample| sample.weight).fold(0.0, f64::max);
        let completed = packets(&ends) + 2.0 * (coarsest * (packets(&ends) + coarsest)).sqrt();
        let is_forged = 2.0 * completed < packets(&samples) && share_taken(group) < 0.5;
        return is_forged.then(|| (measure(Remedy::Challenge, Evidence::Forged, whole), true));
    }
    // Where the other direction is not seen, a transfer's segments all look stray.
    let may_be_transfer = vector == Vector::StraySegments
        && (!has_senders(&samples, 8) || is_live && !host.is_own(address));
    if may_be_transfer || vector == Vector::OrphanFragments || share_taken(group) > 0.5 {
        return None;
    }
    let by_value = [Field::Sport, Field::Length].into_iter().find_map(|field| {
        let &(value, _) = heavy_hitters(&samples, 0.5, |sample| sample.value(field)).first()?;
        Some(whole.clone().with_numbers(field, [value]))
    });
    let signature = by_value.unwrap_or(whole);
    let signature = signature.clone().narrowed(&signature.select(&samples), ALL_FIELDS);
    Some((measure(Remedy::Signature, Evidence::Ignored, signature), false))
}

fn share_taken(group: &[&Judged]) -> f64 {
    group.iter().filter(|judged| judged.is_taken()).count() as f64 / group.len() as f64
}

struct Adviser<'a> {
    /// The unsolicited samples that no suggestion matches yet.
    left: Vec<&'a Judged>,
    all: Volume,
    seconds: f64,
    threshold: Option<&'a Threshold>,
    advice: Advice,
}

impl Adviser<'_> {
    fn is_worth_a_rule(&self, samples: &[&Sample], min_load: f64) -> bool {
        let volume = Volume::of(samples);
        let load = self.threshold.map(|threshold| (volume / self.seconds).load(threshold));
        samples.len() >= MIN_SAMPLES
            && load.is_none_or(|load| load >= min_load)
            && (volume.share_of(self.all) >= MIN_SHARE || load >= Some(1.0))
    }

    /// Adds the suggestion if it is worth a rule, and returns whether it did.
    fn offer(&mut self, measure: Measure, has_evidence: bool) -> bool {
        let (caught, rest): (Vec<&Judged>, _) =
            self.left.iter().partition(|judged| measure.signature.accepts(&judged.sample));
        let samples = caught.iter().map(|judged| &judged.sample).collect_vec();
        let has_room = self.advice.suggestions.len() < MAX_SUGGESTIONS;
        if !has_room
            || !self.is_worth_a_rule(&samples, if has_evidence { MIN_PROVED } else { MIN_GUESSED })
        {
            return false;
        }
        let real = caught
            .iter()
            .filter(|judged| judged.is_taken() || judged.sample.is_known && !has_evidence);
        let real_packets = real.map(|judged| judged.sample.weight).sum();
        self.advice.suggestions.push(Suggestion {
            measure,
            has_evidence,
            volume: Volume::of(&samples),
            real_packets,
        });
        self.left = rest;
        true
    }

    /// Once most first fragments are dropped, the later ones stop being `related`, and are useless.
    fn offer_for_later_fragments(&mut self, passed: &[&Sample]) {
        let firsts =
            passed.iter().copied().filter(|sample| sample.is_first_fragment()).collect_vec();
        let is_caught = |sample: &Sample| {
            self.advice.suggestions.iter().any(|found| found.measure.signature.accepts(sample))
        };
        let follow = share(&firsts, is_caught) > 0.5;
        let is_orphan = |sample: &&Sample| {
            sample.is(Packet::LATER_FRAGMENT)
                && (follow || sample.is_unsolicited())
                && !is_caught(sample)
        };
        let orphans = passed.iter().copied().filter(is_orphan).collect_vec();
        if self.is_worth_a_rule(&orphans, MIN_GUESSED) {
            let signature =
                Signature::default().with(Field::Fragment, ["later"]).with(Field::State, ["none"]);
            let (vector, layer) = (Vector::OrphanFragments, Layer::Base);
            let measure = Measure {
                vector,
                layer,
                remedy: Remedy::Unwanted,
                evidence: Evidence::Refused,
                signature,
            };
            self.advice.suggestions.push(Suggestion {
                measure,
                has_evidence: true,
                volume: Volume::of(&orphans),
                real_packets: 0.0,
            });
            self.advice.busy.retain(|(signature, _)| {
                !orphans.first().is_some_and(|orphan| signature.accepts(orphan))
            });
        }
    }
}
