//! The guard: it reads the samples, and hands the engine the rules that stop a flood.

mod attack;
mod board;
mod journal;
mod surroundings;
mod watch;
mod webhook;

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tracing::warn;
use xdpd_guard::Calm;
use xdpd_policy::error::Result;
use xdpd_policy::{DeviceName, GuardMode};
use xdpd_proto::v1::{self, GuardSettings, GuardStatus, GuardedInterface};

use crate::engine::{Change, Handle, Request, Snapshot};
use crate::services::sampling::{Sampling, TICK};
use crate::services::supervisor::{Service, on_thread};
use crate::threads::lock;
use board::Board;
pub use surroundings::Surroundings;

/// After the engine has refused its rules.
const RETRY: Duration = Duration::from_secs(2);

pub struct Guard {
    engine: Handle,
    sampling: Arc<Sampling>,
    /// Held during a search, so nobody may take it on the async runtime.
    board: Mutex<Board>,
}

impl Service for Guard {
    const NAME: &str = "guard";

    fn is_wanted(&self, now: &Snapshot) -> bool {
        now.policy.guard.is_on()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        on_thread(self, Self::watch).await
    }

    fn add_to_status(&self, now: &Snapshot, status: &mut v1::Status) {
        status.problems.extend(self.problems(now));
        status.notes.extend(self.attacks().iter().map(
            |v1::Attack { interface, started_at, .. }| {
                format!("{interface} is under attack since {started_at}; see `xdpctl guard status`")
            },
        ));
        status.notes.extend(self.webhook_failure(now));
    }
}

impl Guard {
    /// Blocks.
    pub fn open(engine: &Handle, sampling: &Arc<Sampling>) -> Self {
        let board = Mutex::new(Board::open(engine));
        Self { engine: engine.clone(), sampling: sampling.clone(), board }
    }

    /// Blocks until it is switched off, and then takes its rules away.
    fn watch(&self) -> Result<()> {
        let mut seen = self.engine.snapshot();
        if seen.policy.guard.is_on() {
            let reader = self.sampling.reader();
            let (mut around, mut next_try) = (Surroundings::of(&seen), Instant::now());
            loop {
                thread::sleep(TICK);
                let now = self.engine.snapshot();
                if !now.is_set_up_like(&seen) {
                    around = Surroundings::of(&now);
                }
                seen = now.clone();
                if !around.settings.is_on() {
                    break;
                }
                lock(&self.board).step(&reader.take(), &now, &around);
                if Instant::now() >= next_try && self.enforce(&now).is_err() {
                    next_try = Instant::now() + RETRY;
                }
            }
        }
        lock(&self.board).keep_only(&seen, |_| false);
        self.enforce(&seen)
    }

    fn enforce(&self, now: &Snapshot) -> Result<()> {
        let rules = lock(&self.board).rules(now.policy.guard.mode());
        let mut outcome = Ok(());
        if rules != now.state.layers.guard {
            let request = Request::automatic(Change::GuardRules(rules));
            outcome = self.engine.transact_blocking(request).map(drop);
        }
        let (mut board, refusal) = (lock(&self.board), outcome.as_ref().err());
        let refusal = refusal.map(|cause| format!("the guard cannot change its rules: {cause}"));
        refusal.iter().filter(|_| refusal != board.refusal).for_each(|it| warn!("{it}"));
        board.refusal = refusal;
        outcome
    }

    /// Empty while the guard is off.
    pub fn calm(&self, interface: &DeviceName) -> Arc<Calm> {
        lock(&self.board).watches.get(interface).map(|it| it.calm.clone()).unwrap_or_default()
    }

    /// The oldest first.
    pub fn log(&self) -> Vec<v1::Attack> {
        lock(&self.board).journal.attacks.iter().map(Into::into).collect()
    }

    pub fn attacks(&self) -> Vec<v1::Attack> {
        lock(&self.board)
            .watches
            .values()
            .filter_map(|it| it.attack.as_ref())
            .map(Into::into)
            .collect()
    }

    fn problems(&self, Snapshot { state, policy, .. }: &Snapshot) -> Vec<String> {
        let is_left_out = |rule: &&Arc<xdpd_policy::Rule>| {
            policy.guard.mode() == GuardMode::Enforce
                && policy.rule_position(&rule.name).is_none()
                && rule.interfaces.iter().all(|name| policy.interfaces.contains_key(name))
        };
        let left_out = state.layers.guard.iter().filter(is_left_out).map(|it| {
            format!("the policy has no room for the guard's rule {}; remove some rules", it.name)
        });
        left_out.chain(lock(&self.board).refusal.clone()).collect()
    }

    /// Why the webhook missed its latest event.
    fn webhook_failure(&self, now: &Snapshot) -> Option<String> {
        lock(&self.board).journal.webhooks.failure().filter(|_| now.policy.guard.webhook.is_some())
    }

    pub fn status(&self, now: &Snapshot) -> GuardStatus {
        let problems = self.problems(now).into_iter().chain(self.webhook_failure(now)).collect();
        let (board, policy) = (lock(&self.board), &now.policy);
        let interface = |name: &DeviceName| {
            let watch = board.watches.get(name);
            let rates = watch.map(|it| it.rates()).unwrap_or_default();
            let in_force = policy.rules[..policy.guard_rules()]
                .iter()
                .filter(|it| it.interfaces.contains(name));
            GuardedInterface {
                name: name.to_string(),
                packets_per_second: rates.passed_packets as u64,
                bits_per_second: 8 * rates.passed_bytes as u64,
                calm_samples: watch.map_or(0, |it| it.calm.size() as u32),
                attacks: board.journal.counts.get(name).copied().unwrap_or(0),
                rules: in_force.count() as u32,
                attack: watch.and_then(|it| it.attack.as_ref()).map(Into::into),
            }
        };
        GuardStatus {
            settings: Some(GuardSettings {
                mode: Some(policy.guard.mode().to_string()),
                threshold: Some(policy.guard.threshold().to_string()),
                hold: Some(policy.guard.hold().to_string()),
                exclude: policy.guard.exclude().iter().map(ToString::to_string).collect(),
                webhook_format: policy.guard.webhook_format().map(|format| format.to_string()),
            }),
            interfaces: policy.interfaces.keys().map(interface).collect(),
            problems,
        }
    }
}
