//! The latest steps' samples. Each waits a moment for its answer before it is judged.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::sources::Memory;
use xdpd_lists::Prefix;
use xdpd_policy::{GuardMode, Proto};

use super::events::{MeasureId, Observations};
use crate::SECOND;
use crate::evidence::{
    AnswerPath, Host, Judged, ServiceKey, Services, StackCounts, Vector, Window, has_socket,
    is_watched, look_up_source,
};
use crate::packets::{Sample, Volume};

/// How long a step's samples wait. With a step of 100 ms, each packet has had 200 to 300 ms.
const PATIENCE: u64 = SECOND * 18 / 100;
/// The most steps that are kept.
const MAX_STEPS: usize = 16;
const RATE_STEPS: usize = 5;

/// An amount of traffic, and the number of samples that it is estimated from.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub volume: Volume,
    pub samples: u32,
}

impl Estimate {
    /// The share of the estimate that is left after allowing for chance.
    pub fn confidence(self) -> f64 {
        1.0 - 3.0 / f64::from(self.samples).sqrt()
    }
}

#[derive(Default)]
pub struct ByAddress(pub BTreeMap<Prefix, Estimate>);

impl ByAddress {
    fn add(&mut self, address: Prefix, volume: Volume, samples: u32) {
        let sum = self.0.entry(address).or_default();
        *sum = Estimate { volume: sum.volume + volume, samples: sum.samples + samples };
    }

    /// The traffic for an address, or for all those of a prefix.
    pub fn at(&self, destination: Prefix) -> Volume {
        self.0.range(destination..=destination.last_host()).map(|(_, sum)| sum.volume).sum()
    }

    pub fn total(&self) -> Volume {
        self.0.values().map(|sum| sum.volume).sum()
    }
}

/// Whether a limit has stopped the packet.
pub fn is_limited(sample: &Sample) -> bool {
    matches!(sample.outcome, Outcome::DropLimit | Outcome::Truncated) && sample.is_unsolicited()
}

/// The unsolicited packets of one step.
pub struct Step {
    pub number: u64,
    pub ended_at: u64,
    pub seconds: f64,
    pub is_judged: bool,
    /// Sorted by destination. Until the step is judged, their verdicts mean nothing.
    pub passed: Vec<Judged>,
    pub stopped: Vec<(MeasureId, Sample)>,
    /// What an operator's own limit has dropped.
    limited: Vec<Judged>,
    /// All three of those, by address.
    pub traffic: ByAddress,
    pub stopped_by: HashMap<MeasureId, Volume>,
    own_udp: f64,
    counts: StackCounts,
    drops: Vec<(u32, f64)>,
    fragment_senders: Vec<u64>,
}

#[derive(Default)]
pub struct History {
    steps: VecDeque<Step>,
    /// The number of the latest step.
    pub number: u64,
}

impl History {
    pub fn add<H: Host, M: Memory>(&mut self, seen: &Observations<'_, H, M>, now: u64) {
        self.number += 1;
        let servers = seen.host.servers().unwrap_or_default().iter();
        let losing = servers.filter(|server| server.proto == Proto::UDP && server.drops > 0);
        let mut step = Step {
            number: self.number,
            ended_at: now,
            seconds: seen.seconds,
            is_judged: false,
            passed: Vec::new(),
            stopped: Vec::new(),
            limited: Vec::new(),
            traffic: ByAddress::default(),
            stopped_by: HashMap::default(),
            own_udp: 0.0,
            counts: seen.counts,
            drops: losing.map(|server| (server.port, server.drops as f64)).collect(),
            fragment_senders: Vec::new(),
        };
        for &(sample, stopped_by) in seen.samples.iter().filter(|(sample, _)| is_watched(sample)) {
            step.add(sample, stopped_by, seen, now);
        }
        step.passed.sort_by_cached_key(|judged| judged.sample.dst());
        step.fragment_senders.sort_unstable();
        step.fragment_senders.dedup();
        self.steps.push_back(step);
        if self.steps.len() > MAX_STEPS {
            self.steps.pop_front();
        }
    }

    /// Returns the next step whose samples have waited long enough, and marks it as judged.
    pub fn next_to_judge(&mut self, now: u64) -> Option<&mut Step> {
        let step = self
            .steps
            .iter_mut()
            .find(|step| !step.is_judged && now - step.ended_at >= PATIENCE)?;
        step.is_judged = true;
        Some(step)
    }

    /// The steps from the latest back.
    pub fn latest(&self) -> impl Iterator<Item = &Step> + Clone {
        self.steps.iter().rev()
    }

    pub fn judged(&self) -> impl Iterator<Item = &Step> + Clone {
        self.latest().filter(|step| step.is_judged)
    }

    /// What the guard has stopped on its way to a service in the latest step, per second.
    pub fn stopped_at(&self, service: ServiceKey) -> Volume {
        let stopped =
            self.latest().take(1).flat_map(|step| &step.stopped).map(|(_, sample)| sample);
        let own = stopped.filter(|sample| ServiceKey::of(sample) == Some(service));
        own.fold(Volume::default(), |sum, sample| sum.and(sample, true))
            / seconds_of(self.latest().take(1))
    }

    /// Each address's traffic per second, over the latest steps.
    pub fn rates(&self) -> ByAddress {
        let steps = || self.latest().take(RATE_STEPS);
        let (seconds, mut rates) = (seconds_of(steps()), ByAddress::default());
        for (&address, sum) in steps().flat_map(|step| &step.traffic.0) {
            rates.add(address, sum.volume / seconds, sum.samples);
        }
        rates
    }
}

pub fn seconds_of<'a>(steps: impl Iterator<Item = &'a Step>) -> f64 {
    steps.map(|step| step.seconds).sum::<f64>().max(f64::MIN_POSITIVE)
}

impl Step {
    /// The packets that passed for an address, or for all those of a prefix.
    pub fn passed_at(&self, destination: Prefix) -> &[Judged] {
        let later = &self.passed
            [self.passed.partition_point(|judged| judged.sample.dst() < Some(destination))..];
        &later
            [..later.partition_point(|judged| judged.sample.dst() <= Some(destination.last_host()))]
    }

    fn add<H: Host, M: Memory>(
        &mut self,
        mut sample: Sample,
        stopped_by: Option<MeasureId>,
        seen: &Observations<'_, H, M>,
        now: u64,
    ) {
        let (Some(destination), is_stopped) = (sample.dst(), sample.outcome.is_stopped()) else {
            return;
        };
        if seen.networks.protection(destination).mode == GuardMode::Off {
            return;
        }
        let is_own = seen.host.is_own(destination);
        // On a bridge, a socket of this host that is bound to all addresses seems to take them too.
        if !is_own && has_socket(&sample) {
            sample.state = State::Unknown;
        }
        if !is_stopped {
            let reaches_stack = matches!(
                sample.outcome,
                Outcome::Pass
                    | Outcome::RedirectCpu
                    | Outcome::FallbackCpu
                    | Outcome::FallbackRoute
            );
            let is_datagram =
                sample.proto() == Proto::UDP && !sample.is(xdpd_abi::context::Packet::FRAGMENT);
            // A full queue loses a flood and real packets alike, as a socket's full buffer does.
            let is_lost = sample.outcome == Outcome::DropCongestion;
            if is_datagram && is_own {
                if is_lost && has_socket(&sample) {
                    self.drops.push((sample.packet.dport, sample.weight));
                } else if reaches_stack || is_lost && !seen.host.may_redirect() {
                    self.own_udp += sample.weight;
                }
            }
            self.fragment_senders.extend(sample.is_first_fragment().then(|| sample.sender()));
            // What XDP hands to another program or socket gets no answer that could be seen.
            let is_delivered = reaches_stack || is_lost || sample.outcome.is_forwarded() && !is_own;
            if !sample.is_unsolicited() || !is_delivered {
                return;
            }
            sample.is_known = look_up_source(seen.memory, &sample, now);
            self.passed.push(Judged::of(seen.memory, sample, now));
        } else if let Some(id) = stopped_by {
            self.stopped.push((id, sample));
            let volume = self.stopped_by.entry(id).or_default();
            *volume = volume.and(&sample, true);
        } else if is_limited(&sample) {
            sample.is_known = look_up_source(seen.memory, &sample, now);
            self.limited.push(Judged::unanswered(sample));
        } else {
            return;
        }
        self.traffic.add(destination, Volume::default().and(&sample, is_stopped), 1);
    }
}

/// Gathers some steps into a window. `keeps` chooses among the packets that passed.
pub fn window<'a, H: Host>(
    steps: impl Iterator<Item = &'a Step> + Clone,
    keeps: impl Fn(&Step, &Judged) -> bool,
    (host, services): (&'a H, &'a Services),
    [watched_for, now]: [u64; 2],
) -> Window<'a, H> {
    let mut window = Window {
        passed: Vec::new(),
        limited: Vec::new(),
        seconds: seconds_of(steps.clone()),
        own_udp: 0.0,
        counts: StackCounts::default(),
        drops: BTreeMap::new(),
        fragment_senders: Vec::new(),
        host,
        services,
        watched_for,
        now,
    };
    for step in steps {
        (window.own_udp, window.counts) =
            (window.own_udp + step.own_udp, window.counts + step.counts);
        for judged in &step.passed {
            if keeps(step, judged) {
                window.passed.push(judged);
            } else if judged.sample.proto() == Proto::UDP
                && !matches!(judged.vector, Vector::Service { .. })
            {
                // Otherwise its refusal would be held against the packets that are kept.
                window.own_udp -= judged.sample.weight;
                window.counts.udp_without_socket -= judged.sample.weight;
            }
        }
        // Where the answers are unseen, a limit on a real transfer would look the same.
        let may_be_transfer = |judged: &Judged| {
            let path = judged.sample.dst().map(|address| services.paths.of(address));
            judged.vector == Vector::StraySegments && path == Some(AnswerPath::Unseen)
        };
        window.limited.extend(
            step.limited.iter().filter(|judged| keeps(step, judged) && !may_be_transfer(judged)),
        );
        step.drops
            .iter()
            .for_each(|&(port, drops)| *window.drops.entry(port).or_default() += drops);
        window.fragment_senders.extend(&step.fragment_senders);
    }
    window.fragment_senders.sort_unstable();
    window
}
