//! The guard: it reads the samples, and hands the engine the rules that stop a flood.

mod attack;
mod detector;
mod detectors;
mod host_facts;
mod journal;
mod webhook;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use xdpd_guard::Calm;
use xdpd_policy::error::Result;
use xdpd_policy::{DeviceName, GuardMode};
use xdpd_proto::v1::{self, GuardStatus, GuardedInterface};

use crate::engine::{Change, Handle, Request, Snapshot};
use crate::logging::note_problem;
use crate::report::policy::ToApi;
use crate::services::sampling::{Sampling, TICK};
use crate::services::supervisor::{Service, on_thread};
use detectors::Detectors;
pub use host_facts::HostFacts;

/// The pause after the engine has refused the guard's rules.
const RETRY: Duration = Duration::from_secs(2);

pub struct Guard {
    engine: Handle,
    sampling: Arc<Sampling>,
    /// Locked for the whole of a search, so never lock it on the async runtime.
    detectors: Mutex<Detectors>,
}

impl Service for Guard {
    const NAME: &str = "guard";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        snapshot.policy.guard.is_on()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        on_thread(self, Self::watch).await
    }

    fn add_to_status(&self, snapshot: &Snapshot, status: &mut v1::Status) {
        status.problems.extend(self.problems(snapshot));
        status.notes.extend(self.attacks().into_iter().map(|attack| {
            let v1::Attack { interface, started_at, .. } = attack;
            format!("{interface} is under attack since {started_at}; see `xdpctl guard status`")
        }));
        status.notes.extend(self.webhook_failure(snapshot));
    }
}

impl Guard {
    /// Reads the stored attacks and rules. Blocks.
    pub fn open(engine: &Handle, sampling: &Arc<Sampling>) -> Self {
        let detectors = Mutex::new(Detectors::open(engine));
        Self { engine: engine.clone(), sampling: sampling.clone(), detectors }
    }

    /// Works until the guard is switched off, and then removes its rules.
    fn watch(&self) -> Result<()> {
        let mut seen = self.engine.snapshot();
        if seen.policy.guard.is_on() {
            let reader = self.sampling.reader();
            let (mut facts, mut next_try) = (HostFacts::of(&seen), Instant::now());
            loop {
                thread::sleep(TICK);
                let snapshot = self.engine.snapshot();
                if !snapshot.is_set_up_like(&seen) {
                    facts = HostFacts::of(&snapshot);
                }
                seen = snapshot.clone();
                if !facts.settings.is_on() {
                    break;
                }
                self.detectors.lock().step(&reader.take(), &snapshot, &facts);
                if Instant::now() >= next_try && self.enforce(&snapshot).is_err() {
                    next_try = Instant::now() + RETRY;
                }
            }
        }
        self.detectors.lock().keep_only(&seen, |_| false);
        self.enforce(&seen)
    }

    fn enforce(&self, snapshot: &Snapshot) -> Result<()> {
        let rules = self.detectors.lock().rules(snapshot.policy.guard.mode());
        let mut outcome = Ok(());
        if rules != snapshot.state.layers.guard {
            let request = Request::automatic(Change::GuardRules(rules));
            outcome = self.engine.transact_blocking(request).map(drop);
        }
        let refusal = |cause| format!("the guard cannot change its rules: {cause}");
        note_problem(&mut self.detectors.lock().refusal, outcome.as_ref().err().map(refusal));
        outcome
    }

    /// Returns the samples of an interface's normal traffic. There are none while the guard is off.
    pub fn calm(&self, interface: &DeviceName) -> Arc<Calm> {
        let detectors = &self.detectors.lock().by_interface;
        detectors.get(interface).map(|detector| detector.calm.clone()).unwrap_or_default()
    }

    pub fn services(&self, _: Option<xdpd_lists::Block>) -> Vec<v1::GuardedService> { vec![] }
    /// Returns the logged attacks, oldest first.
    pub fn log(&self) -> Vec<v1::Attack> {
        self.detectors.lock().journal.attacks.iter().map(Into::into).collect()
    }

    pub fn attacks(&self) -> Vec<v1::Attack> {
        let detectors = &self.detectors.lock().by_interface;
        detectors.values().filter_map(|detector| detector.attack.as_ref()).map(Into::into).collect()
    }

    fn problems(&self, Snapshot { state, policy, .. }: &Snapshot) -> Vec<String> {
        let is_left_out = |rule: &&Arc<xdpd_policy::Rule>| {
            policy.guard.mode() == GuardMode::Enforce
                && policy.rule_position(&rule.name).is_none()
                && rule.interfaces.iter().all(|name| policy.interfaces.contains_key(name))
        };
        let left_out = state.layers.guard.iter().filter(is_left_out).map(|rule| {
            format!("the policy has no room for the guard's rule {}; remove some rules", rule.name)
        });
        left_out.chain(self.detectors.lock().refusal.clone()).collect()
    }

    /// Why the webhook missed its latest event.
    fn webhook_failure(&self, snapshot: &Snapshot) -> Option<String> {
        let failure = self.detectors.lock().journal.webhooks.failure();
        failure.filter(|_| snapshot.policy.guard.webhook.is_some())
    }

    pub fn status(&self, snapshot: &Snapshot) -> GuardStatus {
        let problems =
            self.problems(snapshot).into_iter().chain(self.webhook_failure(snapshot)).collect();
        let (detectors, policy) = (self.detectors.lock(), &snapshot.policy);
        let interface = |name: &DeviceName| {
            let detector = detectors.by_interface.get(name);
            let rates = detector.map(|detector| detector.rates()).unwrap_or_default();
            let guard_rules = policy.rules[..policy.guard_rules()].iter();
            let in_force = guard_rules.filter(|rule| rule.interfaces.contains(name));
            GuardedInterface {
                name: name.to_string(),
                packets_per_second: rates.passed_packets as u64,
                bits_per_second: 8 * rates.passed_bytes as u64,
                calm_samples: detector.map_or(0, |detector| detector.calm.size() as u32),
                attacks: detectors.journal.counts.get(name).copied().unwrap_or(0),
                rules: in_force.count() as u32,
                attack: detector.and_then(|detector| detector.attack.as_ref()).map(Into::into),
 destinations: vec![],           }
        };
        let interfaces = policy.interfaces.keys().map(interface).collect();
        GuardStatus { settings: Some(policy.guard.to_api()), interfaces, problems, known_sources: 0 }
    }
}
