//! Turns what the programs report into log lines and bans.

mod bans;
mod log;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use xdpd_compile::Placement;
use xdpd_dataplane::Reports;
use xdpd_policy::Rule;
use xdpd_policy::error::Result;

use crate::engine::{Handle, Snapshot};
use crate::insight::records::rule_positions;
use crate::services::supervisor::{Service, on_thread};

const TICK: Duration = Duration::from_secs(1);
/// Batches the bans of a flood into few writes to the disk.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Events {
    engine: Handle,
    /// The event ring. The first policy that logs, bans or replies creates it, and it then stays.
    reports: Arc<OnceLock<Reports>>,
}

impl Events {
    pub fn new(engine: &Handle) -> Self {
        Self { engine: engine.clone(), reports: engine.snapshot().view.reports() }
    }
}

impl Service for Events {
    const NAME: &str = "events";

    fn is_wanted(&self, _snapshot: &Snapshot) -> bool {
        self.reports.get().is_some()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        let outcome = on_thread(self, follow).await;
        outcome.map_err(|cause| cause.prefixed("rules can neither log nor ban"))
    }
}

fn follow(Events { engine, reports }: &Events) -> Result<()> {
    let Some(reports) = reports.get() else { return Ok(()) };
    let (mut reader, mut rules) = (reports.reader()?, Rules::default());
    let (mut log, mut bans) = (log::Log::default(), bans::Bans::default());
    let mut last_tick = Instant::now();
    loop {
        let events = reader.take(TICK.saturating_sub(last_tick.elapsed()));
        let mut snapshot = engine.snapshot();
        // A new policy's events arrive just before its snapshot, so wait for the engine to publish.
        if events.iter().any(|event| rules.at(&snapshot, event.rule).is_none()) {
            drop(snapshot);
            engine.call_blocking(|_| Ok(())).unwrap_or_default();
            snapshot = engine.snapshot();
        }
        let known =
            events.iter().filter_map(|event| Some((rules.at(&snapshot, event.rule)?, event)));
        let (to_ban, to_log): (Vec<_>, Vec<_>) = known.partition(|(_, event)| event.is_ban != 0);
        bans.make(engine, &to_ban);
        to_log.iter().for_each(|(rule, event)| log.write(&snapshot, rule, event));
        drop(snapshot);
        if last_tick.elapsed() >= TICK {
            last_tick = Instant::now();
            reports.follow_sysctls();
            log.sum_up(reports);
            bans.sum_up();
        }
        thread::sleep(PAUSE);
    }
}

/// Finds rules by their ledger slots.
#[derive(Default)]
struct Rules {
    placement: Arc<Placement>,
    positions: HashMap<u32, usize>,
}

impl Rules {
    fn at(&mut self, snapshot: &Snapshot, slot: u16) -> Option<Arc<Rule>> {
        if !Arc::ptr_eq(&self.placement, &snapshot.view.placement) {
            self.placement = snapshot.view.placement.clone();
            self.positions = rule_positions(&self.placement);
        }
        snapshot.policy.rules.get(*self.positions.get(&(u32::from(slot) + 1))?).cloned()
    }
}
