//! Detects the attacks on one interface, and decides on rules. The caller puts them in force.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tracing::{info, warn};
use xdpd_abi::outcomes::Outcome;
use xdpd_guard::{Calm, Measure, Remedy, Sample, Scene, Threshold, Volume};
use xdpd_policy::{DeviceName, GuardMode, Name, Time};

use super::attack::Attack;
use super::host_facts::HostFacts;

/// The number of ticks over which rates are measured and floods are searched.
const WINDOW: usize = 5;
const MAX_RULES: usize = 12;
/// How long SYN cookies are given to take effect. They begin only once the listen queue is full.
const COOKIE_TRIAL: Duration = Duration::from_secs(1);
/// A rule that has stopped nothing for this long may be replaced by one that is needed.
const IDLE: Duration = Duration::from_secs(2);
/// How long to wait before calling a flood unclear, as its first moments give too few samples.
const SURE_AFTER: Duration = Duration::from_secs(1);
/// Traffic that has passed untouched for this long is learned as normal.
const ACCEPTED_AFTER: Duration = Duration::from_secs(300);
/// A flood counts as ongoing while the rules stop this share of the threshold. That is less than it
/// takes to start an attack, which prevents flapping.
const STILL_FLOODING: f64 = 0.25;

struct Tick {
    seconds: f64,
    /// The samples that passed, without those that the rules stop or would stop.
    passed: Vec<Sample>,
    stopped: Volume,
    is_calm: bool,
}

pub struct ActiveRule {
    pub name: Name,
    pub measure: Measure,
    since: Instant,
    needed_at: Instant,
}

pub struct Detector {
    interface: DeviceName,
    pub calm: Arc<Calm>,
    window: VecDeque<Tick>,
    pub rules: Vec<ActiveRule>,
    pub attack: Option<Attack>,
    flooded_at: Instant,
    /// The load per second that the last search attributed to real clients.
    real: f64,
    undecided_since: Option<Instant>,
}

impl Detector {
    pub fn new(interface: DeviceName) -> Self {
        Self {
            interface,
            calm: Arc::default(),
            window: VecDeque::new(),
            rules: Vec::new(),
            attack: None,
            flooded_at: Instant::now(),
            real: 0.0,
            undecided_since: None,
        }
    }

    /// Adds a rule for a measure, or replaces the rule that has this name.
    pub fn hold(&mut self, name: Name, measure: Measure, now: Instant) {
        let attack = self.attack.get_or_insert_with(|| Attack::begin(self.interface.clone()));
        attack.note_rule(&name, &measure);
        for tick in &mut self.window {
            let stopped = tick.passed.extract_if(.., |sample| measure.signature.accepts(sample));
            tick.stopped = stopped.fold(tick.stopped, |sum, sample| sum.and(&sample, true));
        }
        let held = ActiveRule { name, measure, since: now, needed_at: now };
        match self.rules.iter_mut().find(|rule| rule.name == held.name) {
            Some(old) => *old = held,
            None => self.rules.push(held),
        }
    }

    /// Renames the rules for which there is a new name.
    pub fn rename(&mut self, mut new_name: impl FnMut(&Name) -> Option<Name>) {
        for rule in &mut self.rules {
            let Some(name) = new_name(&rule.name) else { continue };
            let attack = self.attack.as_mut();
            if let Some(logged) = attack.and_then(|attack| attack.active_rule(&rule.name)) {
                logged.name = name.clone();
            }
            rule.name = name;
        }
    }

    fn release(&mut self, is_due: impl Fn(&ActiveRule) -> bool) {
        for ActiveRule { name, .. } in self.rules.extract_if(.., |rule| is_due(rule)) {
            info!("guard: {name} on {} is lifted", self.interface);
            if let Some(rule) = self.attack.as_mut().and_then(|attack| attack.active_rule(&name)) {
                rule.is_active = false;
            }
        }
    }

    /// Ends any attack at once.
    pub fn stand_down(&mut self) {
        self.release(|_| true);
        if let Some(attack) = &mut self.attack {
            attack.rules.iter_mut().for_each(|rule| rule.is_active = false);
            attack.is_over = true;
        }
    }

    fn seconds(&self) -> f64 {
        self.window.iter().map(|tick| tick.seconds).sum::<f64>().max(f64::MIN_POSITIVE)
    }

    fn passed(&self) -> Vec<&Sample> {
        self.window.iter().flat_map(|tick| &tick.passed).collect()
    }

    /// Returns the recent rates per second: passed outside established flows, and stopped.
    pub fn rates(&self) -> Volume {
        let stopped = self.window.iter().fold(Volume::default(), |sum, tick| sum + tick.stopped);
        (Scene::unsolicited(&self.passed()) + stopped) / self.seconds()
    }

    /// Returns the passed and the stopped load. Clients known to be real are not counted.
    fn loads(&self, threshold: Threshold) -> (f64, f64) {
        let rates = self.rates();
        let passed = threshold.load_of(rates.passed_packets, rates.passed_bytes);
        (passed - self.real, threshold.load_of(rates.dropped_packets, rates.dropped_bytes))
    }

    /// Adds one tick's samples, from which the caller has removed the excluded sources.
    pub fn add(&mut self, samples: Vec<Sample>, seconds: f64, facts: &HostFacts, now: Instant) {
        let (threshold, enforces) =
            (facts.threshold(), facts.settings.mode() == GuardMode::Enforce);
        let (mut passed, mut stopped) = (Vec::new(), vec![Volume::default(); self.rules.len()]);
        let mut let_through = Volume::default();
        for sample in samples.into_iter().filter(|sample| sample.outcome != Outcome::DropBlock) {
            let matching =
                self.rules.iter().positions(|rule| rule.measure.signature.accepts(&sample));
            let deciding =
                matching.min_by_key(|&index| self.rules[index].measure.remedy == Remedy::Cookies);
            match (deciding, sample.outcome.is_stopped()) {
                (None, true) => {}
                (None, false) => passed.push(sample),
                (Some(index), is_stopped) if is_stopped || !enforces => {
                    stopped[index] = stopped[index].and(&sample, true)
                }
                (Some(index), _) if self.rules[index].has_failed(now) => passed.push(sample),
                (Some(_), _) => let_through = let_through.and(&sample, false),
            }
        }
        for (rule, volume) in self.rules.iter().zip(&mut stopped).filter(|_| !enforces) {
            *volume = rule.measure.remedy.would_stop(*volume, seconds, &passed);
        }
        let total = stopped.iter().fold(Volume::default(), |sum, &volume| sum + volume);
        if let Some(attack) = &mut self.attack {
            attack.is_enforced |= enforces;
            for (rule, volume) in self.rules.iter().zip(&stopped) {
                if let Some(rule) = attack.active_rule(&rule.name) {
                    rule.packets += volume.dropped_packets;
                    rule.bytes += volume.dropped_bytes;
                }
            }
        }
        let volume = Scene::unsolicited(&passed.iter().collect_vec()) + let_through + total;
        self.window.push_back(Tick { seconds, passed, stopped: total, is_calm: true });
        let oldest = (self.window.len() > WINDOW).then(|| self.window.pop_front()).flatten();

        let is_flooding = self.is_flooding(threshold);
        let is_accepted = self.undecided_since.is_some_and(|since| now - since > ACCEPTED_AFTER);
        if is_flooding && !is_accepted {
            self.window.iter_mut().for_each(|tick| tick.is_calm = false);
        } else if let Some(tick) = oldest.filter(|tick| tick.is_calm) {
            let passed = tick.passed.iter().collect_vec();
            Arc::make_mut(&mut self.calm).learn(&passed, tick.seconds, threshold);
        }
        if is_flooding {
            let min = self.floor(threshold) * seconds / 2.0;
            let is_needed = |volume: &Volume| {
                threshold.load_of(volume.dropped_packets, volume.dropped_bytes) >= min
            };
            let needed = self.rules.iter_mut().zip(&stopped).filter(|pair| is_needed(pair.1));
            needed.for_each(|pair| pair.0.needed_at = now);
            self.note_flood(volume, now);
        }
        let hold = facts.settings.hold_time();
        self.release(|rule| now - rule.needed_at > hold);
        if self.rules.is_empty() && now - self.flooded_at > hold {
            self.stand_down();
        }
    }

    fn note_flood(&mut self, volume: Volume, now: Instant) {
        let rates = self.rates();
        self.flooded_at = now;
        if let Some(attack) = &mut self.attack {
            (attack.last_seen_at, attack.volume) = (Time::now(), attack.volume + volume);
            attack.peak_packets = attack.peak_packets.max(rates.packets());
            attack.peak_bits = attack.peak_bits.max(8.0 * rates.bytes());
        }
    }

    fn is_flooding(&self, threshold: Threshold) -> bool {
        let ((passing, stopped), limit) = (self.loads(threshold), threshold.per_second());
        passing > limit || stopped >= STILL_FLOODING * limit
    }

    /// Returns the minimum load per second that is worth a rule.
    fn floor(&self, threshold: Threshold) -> f64 {
        let ((passing, stopped), limit) = (self.loads(threshold), threshold.per_second());
        ((passing + stopped) / 100.0).clamp(limit / 200.0, limit / 10.0)
    }

    /// Looks for more traffic to stop. `new_name` returns an unused rule name.
    pub fn search(&mut self, facts: &HostFacts, now: Instant, new_name: &mut impl FnMut() -> Name) {
        let threshold = facts.threshold();
        self.real = 0.0;
        if !self.is_flooding(threshold) || self.loads(threshold).0 < self.floor(threshold) {
            self.undecided_since = None;
            return;
        }
        let (passed, ends_here) = (self.passed(), facts.ends_here(&self.interface));
        let in_force = self.rules.iter().map(|rule| &rule.measure).collect_vec();
        let (seconds, floor, calm) = (self.seconds(), self.floor(threshold), &*self.calm);
        let scene = Scene {
            passed: &passed,
            seconds,
            threshold,
            floor,
            calm,
            ends_here: &ends_here,
            tracks_flows: true,
            in_force: &in_force,
        };
        let plan = scene.plan();
        let (undecided, measures) = (plan.undecided(), plan.measures);
        self.real = plan.real;
        if !self.is_flooding(threshold) {
            self.undecided_since = None;
            return;
        }
        if self.attack.is_none() {
            let is_enforced = facts.settings.mode() == GuardMode::Enforce;
            self.attack = Some(Attack { is_enforced, ..Attack::begin(self.interface.clone()) });
            self.note_flood(Scene::unsolicited(&self.passed()), now);
        }
        let is_full = !measures.into_iter().all(|measure| self.adopt(measure, now, new_name));
        let is_left = self.loads(threshold).0 > threshold.per_second();
        self.undecided_since = (is_left && !is_full).then(|| self.undecided_since.unwrap_or(now));
        let has_lasted = self.undecided_since.is_some_and(|since| now - since >= SURE_AFTER);
        let what = undecided.map_or("what passes".into(), |traffic| traffic.to_string());
        let note = if is_full {
            format!("all its {MAX_RULES} rules are in use, so some of the flood passes")
        } else if has_lasted {
            format!("it cannot tell {what} from real traffic, and leaves that alone")
        } else {
            return;
        };
        self.set_note(note);
    }

    /// Adds a rule for a measure. Returns false if all the rules are in use.
    fn adopt(
        &mut self,
        measure: Measure,
        now: Instant,
        new_name: &mut impl FnMut() -> Name,
    ) -> bool {
        let earlier = self.rules.iter().find(|rule| rule.measure.core == measure.core);
        let earlier = earlier.map(|rule| rule.name.clone());
        if earlier.is_none() && self.rules.len() >= MAX_RULES {
            let idle = self.rules.iter().filter(|rule| now - rule.needed_at > IDLE);
            let Some(idlest) = idle.min_by_key(|rule| rule.needed_at) else { return false };
            let idlest = idlest.name.clone();
            self.release(|rule| rule.name == idlest);
        }
        self.hold(earlier.unwrap_or_else(new_name), measure, now);
        true
    }

    fn set_note(&mut self, note: String) {
        if let Some(attack) = &mut self.attack {
            if attack.note.is_empty() {
                warn!("guard: on {}, {note}; see `xdpctl traffic`", self.interface);
            }
            attack.note = note;
        }
    }
}

impl ActiveRule {
    /// Returns whether this is a SYN cookie rule past its trial, so what passes needs another rule.
    fn has_failed(&self, now: Instant) -> bool {
        self.measure.remedy == Remedy::Cookies && now - self.since > COOKIE_TRIAL
    }
}
