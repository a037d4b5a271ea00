//! The engine's thread: its jobs, its timers and its heartbeat.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use super::Engine;
use crate::policy::Time;

const TICK: Duration = Duration::from_secs(1);
const RETRY_TICKS: u32 = 10;
/// Expiries are gathered for this long, so that a stream of them does not fill the engine's time.
const EXPIRY_PAUSE: Duration = Duration::from_millis(100);
/// Longer than a query of the host may take, and well short of the unit's watchdog.
const STUCK_AFTER: Duration = Duration::from_secs(10);

pub enum Job {
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
    LookAtHost,
    Stop,
}

/// What the thread shares with its handles.
pub struct Shared {
    pub has_news: AtomicBool,
    /// Held while a large change is prepared: one at a time, and with its staged lists left alone.
    pub bulk: Mutex<()>,
    /// Each load that is running holds a clone.
    pub loads: Arc<()>,
    heartbeat: Mutex<Instant>,
}

impl Shared {
    pub fn new() -> Self {
        let (bulk, loads) = Default::default();
        Self { has_news: AtomicBool::new(true), bulk, loads, heartbeat: Mutex::new(Instant::now()) }
    }

    pub fn stuck_for(&self) -> Option<Duration> {
        let silence = self.heartbeat.lock().unwrap_or_else(PoisonError::into_inner).elapsed();
        Some(silence).filter(|silence| *silence > STUCK_AFTER)
    }
}

pub fn run(mut engine: Engine, queue: &Receiver<Job>, shared: &Shared) {
    let tick_length = sd_notify::watchdog_enabled().map_or(TICK, |limit| TICK.min(limit / 3));
    let (mut next_tick, mut next_expiry, mut ticks) = (Instant::now(), Instant::now(), 0u32);
    let mut needs_trim = false;
    loop {
        *shared.heartbeat.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        let is_tick = Instant::now() >= next_tick;
        let mut outcome = Ok(());
        let due = engine.state.time_to_next_deadline();
        if due == Some(Duration::ZERO) && Instant::now() >= next_expiry {
            outcome = engine.expire(Time::now());
            next_expiry = Instant::now() + if outcome.is_ok() { EXPIRY_PAUSE } else { TICK };
        }
        let retry = is_tick && (ticks % RETRY_TICKS == 0 || engine.upkeep_error.is_some());
        let has_news = shared.has_news.swap(false, Ordering::SeqCst);
        if has_news || retry || is_tick && engine.have_cpus_changed() {
            outcome = outcome.and(engine.follow_host(retry));
        }
        if is_tick {
            (next_tick, ticks) = (Instant::now() + tick_length, ticks.wrapping_add(1));
            engine.follow_clock();
            engine.catch_up_on_disk();
            if engine.recent_edits.forget_old(Arc::strong_count(&shared.loads) > 1) {
                engine.publish();
            }
            if std::mem::take(&mut needs_trim) {
                crate::sys::memory::trim();
            }
            // Fed from here, so that systemd notices an engine that is stuck.
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        if is_tick || outcome.is_err() {
            engine.report_upkeep(outcome);
        }

        let mut wait = next_tick.saturating_duration_since(Instant::now());
        if let Some(due) = due {
            wait = wait.min(due.max(next_expiry.saturating_duration_since(Instant::now())));
        }
        if engine.has_garbage
            && (is_tick || engine.garbage_problem.is_none())
            && let Ok(_no_load_is_staging) = shared.bulk.try_lock()
        {
            engine.collect_garbage();
            needs_trim = true;
            wait = Duration::ZERO;
        }
        match queue.recv_timeout(wait) {
            Ok(Job::Run(job)) => job(&mut engine),
            Ok(Job::LookAtHost) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => {
                return engine.catch_up_on_disk();
            }
        }
    }
}
