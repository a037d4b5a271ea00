//! Turns what the programs report into log lines and bans.

mod bans;
mod log;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use xdpd_compile::Placement;
use xdpd_policy::Rule;
use xdpd_policy::error::{Context, Result};

use crate::engine::{Handle, Snapshot};
use crate::insight::records::rule_positions;
use xdpd_dataplane::Reports;

const TICK: Duration = Duration::from_secs(1);
/// Gathers the bans of a flood into few writes to the disk.
const PAUSE: Duration = Duration::from_millis(20);

/// The thread sleeps until a policy needs it.
pub fn spawn(engine: &Handle) -> Result<()> {
    let (engine, reports) = (engine.clone(), engine.snapshot().view.reports());
    let run = move || {
        if let Err(cause) = follow(&engine, reports.wait()) {
            tracing::error!("rules can neither log nor ban: {cause}");
        }
    };
    thread::Builder::new()
        .name("events".into())
        .spawn(run)
        .map(drop)
        .context("cannot start a thread")
}

fn follow(engine: &Handle, reports: &Reports) -> Result<()> {
    let (mut reader, mut rules) = (reports.reader()?, Rules::default());
    let (mut log, mut bans, mut last_tick) =
        (log::Log::default(), bans::Bans::default(), Instant::now());
    loop {
        let events = reader.take(TICK.saturating_sub(last_tick.elapsed()));
        let mut now = engine.snapshot();
        // A new policy's packets come a moment before its snapshot.
        if events.iter().any(|event| rules.at(&now, event.rule).is_none()) {
            drop(now);
            engine.call_blocking(|_| Ok(())).unwrap_or_default();
            now = engine.snapshot();
        }
        let known = events.iter().filter_map(|event| Some((rules.at(&now, event.rule)?, event)));
        let (to_ban, to_log): (Vec<_>, Vec<_>) = known.partition(|(_, event)| event.is_ban != 0);
        bans.make(engine, &to_ban);
        to_log.iter().for_each(|(rule, event)| log.write(&now, rule, event));
        drop(now);
        if last_tick.elapsed() >= TICK {
            last_tick = Instant::now();
            reports.follow_sysctls();
            log.sum_up(reports);
            bans.sum_up();
        }
        thread::sleep(PAUSE);
    }
}

/// Finds rules by their slots.
#[derive(Default)]
struct Rules {
    placement: Arc<Placement>,
    positions: HashMap<u32, usize>,
}

impl Rules {
    fn at(&mut self, now: &Snapshot, slot: u16) -> Option<Arc<Rule>> {
        if !Arc::ptr_eq(&self.placement, &now.view.placement) {
            self.placement = now.view.placement.clone();
            self.positions = rule_positions(&self.placement);
        }
        now.policy.rules.get(*self.positions.get(&(u32::from(slot) + 1))?).cloned()
    }
}
