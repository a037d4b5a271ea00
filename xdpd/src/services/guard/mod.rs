//! The guard: it reads the samples, and hands the engine the rules that stop a flood.

mod attack;
mod host_facts;
mod interface;
mod interfaces;
mod journal;
mod record;
mod records;
mod report;
mod webhook;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use xdpd_policy::error::Result;
use xdpd_proto::v1;

use crate::engine::{Change, Handle, Request, Snapshot};
use crate::logging::note_problem;
use crate::services::known_sources::KnownSources;
use crate::services::sampling::{Sampling, TICK};
use crate::services::supervisor::{Service, on_thread};
pub use host_facts::HostFacts;
use host_facts::Setup;
use interfaces::Interfaces;
pub use records::Records;

/// The pause after the engine has refused the guard's rules.
const RETRY: Duration = Duration::from_secs(2);
/// The daemon's status names no more attacks than this.
const MAX_ATTACK_NOTES: usize = 5;

pub struct Guard {
    engine: Handle,
    sampling: Arc<Sampling>,
    known_sources: Arc<KnownSources>,
    records: Arc<Records>,
    /// Locked for the whole of a step, so never lock it on the async runtime.
    interfaces: Mutex<Interfaces>,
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
        let attacks = self.attacks();
        status.notes.extend(attacks.iter().take(MAX_ATTACK_NOTES).map(|attack| {
            let v1::Attack { interface, destination, started_at, .. } = attack;
            let victim =
                if destination.is_empty() { String::new() } else { format!(" at {destination}") };
            format!(
                "{interface} is under attack{victim} since {started_at}; see `xdpctl guard status`"
            )
        }));
        let more = attacks.len().saturating_sub(MAX_ATTACK_NOTES);
        status
            .notes
            .extend((more > 0).then(|| format!("{more} more destinations are under attack")));
        status.notes.extend(self.hindrances(snapshot));
    }
}

impl Guard {
    /// Reads the stored attacks and rules. Blocks.
    pub fn open(
        engine: &Handle,
        sampling: &Arc<Sampling>,
        known_sources: &Arc<KnownSources>,
        records: &Arc<Records>,
    ) -> Self {
        let interfaces = Interfaces::open(engine);
        interfaces
            .by_name
            .values()
            .flat_map(|own| &own.attacks)
            .for_each(|attack| records.resume(attack));
        Self {
            engine: engine.clone(),
            sampling: sampling.clone(),
            known_sources: known_sources.clone(),
            records: records.clone(),
            interfaces: Mutex::new(interfaces),
        }
    }

    /// Works until the guard is switched off, and then removes its rules.
    fn watch(&self) -> Result<()> {
        let mut seen = self.engine.snapshot();
        // These outlast a reload that removes `[guard]`, so that the webhook hears of the end.
        let mut settings = seen.policy.guard.clone();
        if settings.is_on() {
            let reader = self.sampling.reader();
            self.interfaces.lock().set_networks(&seen);
            let (mut facts, mut next_try) = (HostFacts::new(&seen), Instant::now());
            loop {
                thread::sleep(TICK);
                let snapshot = self.engine.snapshot();
                if !snapshot.is_set_up_like(&seen) {
                    facts.setup = Setup::of(&snapshot);
                }
                self.interfaces.lock().follow(&seen, &snapshot);
                seen = snapshot.clone();
                if !snapshot.policy.guard.is_on() {
                    break;
                }
                settings.clone_from(&snapshot.policy.guard);
                let batch = reader.take();
                let mut interfaces = self.interfaces.lock();
                // There is no memory of sources while the policy has no interface.
                let floods = snapshot
                    .view
                    .sources
                    .as_ref()
                    .map(|sources| interfaces.step(&batch, &snapshot, &mut facts, sources));
                let has_memory = floods.is_some();
                let is_watched = |name: &_| has_memory && snapshot.policy.is_guarded(name);
                interfaces.record(
                    &settings,
                    is_watched,
                    (&self.records, floods.unwrap_or_default()),
                );
                drop(interfaces);
                if Instant::now() >= next_try && self.enforce(&snapshot).is_err() {
                    next_try = Instant::now() + RETRY;
                }
            }
        }
        self.interfaces.lock().record(&settings, |_| false, (&self.records, Vec::new()));
        self.enforce(&seen)
    }

    fn enforce(&self, snapshot: &Snapshot) -> Result<()> {
        let rules = self.interfaces.lock().rules();
        let mut outcome = Ok(());
        if !Arc::ptr_eq(&rules, &snapshot.state.layers.guard)
            && rules != snapshot.state.layers.guard
        {
            let request = Request::automatic(Change::GuardRules(rules));
            outcome = self.engine.transact_blocking(request).map(drop);
        }
        let refusal = |cause| format!("the guard cannot change its rules: {cause}");
        note_problem(&mut self.interfaces.lock().refusal, outcome.as_ref().err().map(refusal));
        outcome
    }
}
