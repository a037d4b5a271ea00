//! Learns an interface's calm traffic: what passes while there is no flood.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use foldhash::{HashMap, HashMapExt, HashSet};
use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_policy::Proto;

use crate::class::{Class, Kind};
use crate::sample::{Sample, Threshold, packets};
use crate::signature::Signature;

const MAX_CLASSES: usize = 64;
const SAMPLES_PER_CLASS: usize = 512;
/// Until a class has this many samples, its traffic is learned as calm at any rate.
const MIN_LEARNED_SAMPLES: usize = 32;
/// Samples kept per second: many until a class is full, then so few that its samples span minutes.
const QUICK_INTAKE: f64 = 300.0;
const SLOW_INTAKE: f64 = 2.0;
/// The seconds over which rates are averaged.
const AVERAGING_SECONDS: f64 = 60.0;

#[derive(Clone, Default)]
struct Reservoir {
    samples: Vec<Sample>,
    /// Sums that decay over time. `packets / seconds` and `load / seconds` are the usual rates.
    packets: f64,
    load: f64,
    seconds: f64,
}

impl Reservoir {
    fn rate(&self) -> f64 {
        self.packets / self.seconds
    }
}

/// Each service has samples of its own, so that a busy one does not crowd out a quiet one.
#[derive(Clone, Default)]
pub struct Calm {
    classes: BTreeMap<Class, Reservoir>,
    random: Rng,
}

/// The calm traffic that a signature would match, in packets per second.
pub(crate) struct Catch {
    pub total: f64,
    pub busiest_source: f64,
}

impl Calm {
    /// Learns from the samples that have passed in the last `seconds`.
    pub fn learn(&mut self, passed: &[&Sample], seconds: f64, threshold: Threshold) {
        let fading = (-seconds / AVERAGING_SECONDS).exp();
        for reservoir in self.classes.values_mut() {
            (reservoir.packets, reservoir.load) =
                (reservoir.packets * fading, reservoir.load * fading);
            reservoir.seconds = reservoir.seconds * fading + seconds;
        }
        let class = |sample: &&Sample| match Class::of(sample) {
            class if class.kind == Kind::Icmp || sample.state == State::Listening => class,
            class => class.of_any_service(),
        };
        let known =
            |sample: &&Sample| sample.is_unsolicited() || sample.state == State::Established;
        for (class, samples) in passed.iter().copied().filter(known).into_group_map_by(class) {
            let new = || Reservoir { seconds, ..Reservoir::default() };
            let (reservoir, random) =
                (self.classes.entry(class).or_insert_with(new), &mut self.random);
            // Cap the load, so that a flood below the threshold is not learned as calm at once.
            let ceiling =
                (4.0 * reservoir.load / reservoir.seconds).max(threshold.per_second() / 5.0);
            let load = threshold.load(samples.iter().copied());
            let kept = match reservoir.samples.len() < MIN_LEARNED_SAMPLES {
                true => 1.0,
                false => (ceiling * seconds / load).min(1.0),
            };
            reservoir.packets += packets(&samples) * kept;
            reservoir.load += load * kept;
            let is_full = reservoir.samples.len() == SAMPLES_PER_CLASS;
            let intake = seconds * if is_full { SLOW_INTAKE } else { QUICK_INTAKE };
            let count = if kept < 1.0 { 0 } else { (intake + random.f64()) as usize };
            for sample in random.choose_multiple(samples, count) {
                if reservoir.samples.len() == SAMPLES_PER_CLASS {
                    reservoir.samples.swap_remove(random.usize(..SAMPLES_PER_CLASS));
                }
                reservoir.samples.push(Sample { weight: 1.0, ..*sample });
            }
        }
        while self.classes.len() > MAX_CLASSES {
            // Evict from the kind with most classes, so that ICMP types do not crowd out services.
            let sizes = self.classes.keys().counts_by(|class| class.kind);
            let faintest = self.classes.iter().min_by(|a, b| {
                sizes[&b.0.kind].cmp(&sizes[&a.0.kind]).then(a.1.packets.total_cmp(&b.1.packets))
            });
            faintest.map(|entry| *entry.0).and_then(|class| self.classes.remove(&class));
        }
    }

    /// The number of samples in all classes.
    pub fn size(&self) -> usize {
        self.classes.values().map(|reservoir| reservoir.samples.len()).sum()
    }

    fn of_kind(&self, kind: Kind, proto: u32) -> impl Iterator<Item = &Reservoir> {
        let same = self.classes.iter().filter(move |(class, _)| class.kind == kind);
        same.filter(move |(class, _)| class.proto == proto).map(|(_, reservoir)| reservoir)
    }

    pub(crate) fn like(&self, class: Class) -> Vec<&Sample> {
        let samples =
            self.of_kind(class.kind, class.proto).flat_map(|reservoir| &reservoir.samples);
        samples.filter(|sample| class.has(sample)).collect()
    }

    pub(crate) fn senders(&self) -> HashSet<u64> {
        self.classes.values().flat_map(|reservoir| &reservoir.samples).map(Sample::sender).collect()
    }

    pub(crate) fn protocols(&self) -> BTreeSet<u32> {
        self.classes.keys().map(|class| class.proto).collect()
    }

    /// Whether real connections show as established here. They do not if xdpd itself forwards them,
    /// or if routing is asymmetric.
    pub(crate) fn sees_connections(&self) -> bool {
        let rate = |kind| self.of_kind(kind, Proto::TCP.0).map(Reservoir::rate).sum::<f64>();
        rate(Kind::Exchange) > 10.0 * rate(Kind::Segment)
    }

    /// The usual packets per second of the connections to these TCP ports.
    pub(crate) fn established_at(&self, ports: &BTreeSet<u32>) -> f64 {
        let rate = |reservoir: &Reservoir| {
            let is_at_port = |sample: &&Sample| ports.contains(&sample.packet.dport);
            let count = reservoir.samples.iter().filter(is_at_port).count();
            reservoir.rate() * count as f64 / reservoir.samples.len().max(1) as f64
        };
        self.of_kind(Kind::Exchange, Proto::TCP.0).map(rate).sum()
    }

    /// The ports that serve calm traffic without a local socket, such as those behind a NAT rule.
    pub(crate) fn served_ports(&self, proto: Proto) -> BTreeSet<u32> {
        let ports = |kind, holds: fn(&Sample) -> bool| -> BTreeSet<u32> {
            let samples = self.of_kind(kind, proto.0).flat_map(|reservoir| &reservoir.samples);
            let chosen = samples.filter(|sample| holds(sample));
            chosen.filter_map(|sample| sample.value(Field::Dport)).collect()
        };
        let connected = &ports(Kind::Syn, |sample| sample.state == State::Unknown)
            & &ports(Kind::Exchange, |_| true);
        &connected
            | &ports(Kind::Datagram, |sample| sample.is_served && sample.state == State::Unknown)
    }

    pub(crate) fn caught_by(&self, signature: &Signature) -> Option<Catch> {
        let mut by_source = HashMap::<u64, f64>::new();
        for reservoir in self.classes.values() {
            for sample in reservoir.samples.iter().filter(|sample| signature.accepts(sample)) {
                *by_source.entry(sample.sender()).or_default() +=
                    reservoir.rate() / reservoir.samples.len() as f64;
            }
        }
        let busiest_source = by_source.values().copied().reduce(f64::max)?;
        Some(Catch { total: by_source.values().sum(), busiest_source })
    }
}
