//! The engine's thread: its jobs, its timers and its heartbeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use xdpd_dataplane::{BuildJob, BuiltParts};
use xdpd_policy::error::{Result, error};

use super::turns::{Reply, Task, Turns};
use crate::engine::coordinator::Engine;
use crate::engine::parts::Chore;
use crate::threads;

const TICK: Duration = Duration::from_secs(1);
const RETRY_TICKS: u32 = 10;
/// Expiries are gathered for this long, so that a stream of them does not fill the engine's time.
const EXPIRY_PAUSE: Duration = Duration::from_millis(100);
/// How often the engine checks for the end of a grace period, while something waits for one.
const GRACE_POLL: Duration = Duration::from_millis(1);
/// Up to this many queued jobs run before other work gets a time slice.
const JOBS_IN_A_ROW: usize = 64;

pub enum Job {
    /// A quick job that does not change the policy.
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
    /// An edit that is tried at once, and waits for a turn only if it cannot be made in place.
    Edit(Task),
    InTurn(Task),
    Built(Box<Result<BuiltParts>>),
    /// Only wakes the thread, so that it sees [`Shared::has_news`].
    LookAtHost,
    Stop,
}

/// What the thread shares with its handles.
pub struct Shared {
    /// Whether the host has changed since the engine last queued [`Chore::FollowHost`].
    pub has_news: AtomicBool,
    /// Held while a large change is prepared. This keeps out other large changes, and also garbage
    /// collection, which would delete the lists that the change has staged.
    pub bulk: Mutex<()>,
    /// Each load that is running holds a clone.
    pub loads: Arc<()>,
    pub heartbeat: Mutex<Instant>,
}

impl Shared {
    pub fn new() -> Self {
        let (bulk, loads) = Default::default();
        Self { has_news: AtomicBool::new(true), bulk, loads, heartbeat: Mutex::new(Instant::now()) }
    }
}

pub struct Worker {
    engine: Engine,
    shared: Arc<Shared>,
    /// The engine's own queue, through which the builder thread sends its result.
    jobs: Sender<Job>,
    turns: Turns,
    next_tick: Instant,
    ticks: u32,
    next_expiry: Instant,
    /// How long the latest jobs took. Expiry gets as much time, to keep up with a stream of bans.
    jobs_took: Duration,
    needs_trim: bool,
    is_stopping: bool,
}

impl Worker {
    pub fn new(engine: Engine, shared: Arc<Shared>, jobs: Sender<Job>) -> Self {
        Self {
            engine,
            shared,
            jobs,
            turns: Turns::default(),
            next_tick: Instant::now(),
            ticks: 0,
            next_expiry: Instant::now(),
            jobs_took: Duration::ZERO,
            needs_trim: false,
            is_stopping: false,
        }
    }

    pub fn run(mut self, queue: &Receiver<Job>) {
        while !(self.is_stopping && self.turns.is_empty()) {
            *self.shared.heartbeat.lock() = Instant::now();
            let is_tick = Instant::now() >= self.next_tick;
            if is_tick {
                self.tick();
            }
            let mut wait = self.next_tick.saturating_duration_since(Instant::now());
            if !self.is_stopping {
                wait = wait.min(self.do_due_work(is_tick));
            }
            // Save only after garbage collection, which may need the last of the free space.
            if is_tick {
                self.engine.catch_up_on_disk();
            }
            if !self.is_stopping
                && !self.turns.has(Chore::FollowHost)
                && self.shared.has_news.swap(false, Ordering::SeqCst)
            {
                self.add_chore(Chore::FollowHost, |engine| engine.follow_host(false));
            }
            let turns_before = self.turns.len();
            if let Some(order) = self.turns.advance(&mut self.engine) {
                self.build(order);
            }
            // Do not sleep after a turn: work may have fallen due while a chore was queued.
            let has_ended_a_turn = self.turns.len() < turns_before;
            if self.turns.can_advance() || has_ended_a_turn {
                wait = Duration::ZERO;
            } else if self.engine.dataplane.has_retired() {
                wait = wait.min(GRACE_POLL);
            }
            match queue.recv_timeout(wait) {
                Ok(first) => {
                    let start = Instant::now();
                    self.take(first);
                    queue.try_iter().take(JOBS_IN_A_ROW).for_each(|job| self.take(job));
                    self.jobs_took = start.elapsed();
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.engine.catch_up_on_disk();
    }

    fn take(&mut self, job: Job) {
        match job {
            Job::Built(parts) => self.turns.accept(&mut self.engine, *parts),
            _ if self.is_stopping => {}
            Job::Run(job) => job(&mut self.engine),
            Job::Edit(mut task) => match task(&mut self.engine) {
                Poll::Ready(reply) => reply(&mut self.engine),
                Poll::Pending => self.turns.push(task, None),
            },
            Job::InTurn(task) => self.turns.push(task, None),
            Job::LookAtHost => {}
            Job::Stop => self.is_stopping = true,
        }
    }

    fn build(&mut self, order: BuildJob) {
        let jobs = self.jobs.clone();
        let build = move || {
            let parts = std::panic::catch_unwind(std::panic::AssertUnwindSafe(order));
            let parts = parts.unwrap_or_else(|_| Err(error!(Failed, "building the tables failed")));
            let _ = jobs.send(Job::Built(Box::new(parts)));
        };
        self.needs_trim = true;
        if let Err(cause) = threads::spawn("builder", build) {
            self.turns.accept(&mut self.engine, Err(cause));
        }
    }

    fn add_chore(
        &mut self,
        chore: Chore,
        mut work: impl FnMut(&mut Engine) -> Poll<Result<()>> + Send + 'static,
    ) {
        if !self.turns.has(chore) {
            let report = move |outcome| {
                Box::new(move |engine: &mut Engine| engine.report_upkeep(chore, outcome)) as Reply
            };
            self.turns.push(Box::new(move |engine| work(engine).map(report)), Some(chore));
        }
    }

    fn tick(&mut self) {
        let length = sd_notify::watchdog_enabled().map_or(TICK, |limit| TICK.min(limit / 3));
        let retry = self.ticks.is_multiple_of(RETRY_TICKS)
            || self.engine.publisher.has_failed(Chore::FollowHost);
        (self.next_tick, self.ticks) = (Instant::now() + length, self.ticks.wrapping_add(1));
        if !self.is_stopping && (retry || self.engine.have_cpus_changed()) {
            self.engine.host.mark_stale(None);
            self.add_chore(Chore::FollowHost, move |engine| engine.follow_host(retry));
        }
        if self.engine.dataplane.have_callees_changed() {
            self.shared.has_news.store(true, Ordering::SeqCst);
        }
        self.engine.follow_clock();
        if self.engine.recent_edits.forget_old(Arc::strong_count(&self.shared.loads) > 1) {
            self.engine.publish();
        }
        // Trimming the heap blocks threads that free memory, so wait until none is being freed.
        let is_freeing = self.engine.dataplane.has_retired()
            || self.next_expiry <= Instant::now()
                && self.engine.state().time_to_entry_deadline() == Some(Duration::ZERO);
        if !is_freeing && std::mem::take(&mut self.needs_trim) {
            self.engine.dataplane.in_background(xdpd_host::memory::trim);
        }
        // The engine itself feeds the watchdog, so that systemd notices if it is stuck.
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
    }

    /// Does one time slice of the work that is due, and returns the time until more is due.
    fn do_due_work(&mut self, is_tick: bool) -> Duration {
        let mut wait = self.expire_entries();
        // A chore that has failed is retried only once per tick.
        let [may_expire, may_renew] = [Chore::ExpirePolicy, Chore::RenewSets]
            .map(|chore| is_tick || !self.engine.publisher.has_failed(chore));
        match self.engine.state().time_to_policy_deadline() {
            Some(Duration::ZERO) if may_expire => {
                self.add_chore(Chore::ExpirePolicy, Engine::expire_policy)
            }
            Some(Duration::ZERO) => {}
            due => wait = wait.min(due.unwrap_or(TICK)),
        }
        // Skip the rebuild while entries expire by the thousand: the table would be stale at once.
        if may_renew && !wait.is_zero() && self.engine.dataplane.sets_need_rebuild() {
            self.add_chore(Chore::RenewSets, Engine::renew_sets);
        }
        if self.engine.storage.is_collection_due(is_tick)
            && let Some(_no_load_is_staging) = self.shared.bulk.try_lock()
        {
            self.engine.collect_garbage();
            (self.needs_trim, wait) = (true, Duration::ZERO);
        }
        wait
    }

    fn expire_entries(&mut self) -> Duration {
        let Some(due) = self.engine.state().time_to_entry_deadline() else { return TICK };
        let wait = due.max(self.next_expiry.saturating_duration_since(Instant::now()));
        if !wait.is_zero() || self.turns.has(Chore::ExpireEntries) {
            return if wait.is_zero() { TICK } else { wait };
        }
        self.needs_trim = true;
        // If expiry failed before, perhaps for lack of memory, use small steps instead of a copy.
        if !self.engine.publisher.has_failed(Chore::ExpireEntries) && self.engine.is_mass_due() {
            let mut progress = None;
            self.add_chore(Chore::ExpireEntries, move |engine| engine.expire_mass(&mut progress));
            return TICK;
        }
        let until = Instant::now() + std::mem::take(&mut self.jobs_took);
        let mut outcome = self.engine.expire_entries();
        while matches!(outcome, Poll::Ready(Ok(true))) && Instant::now() < until {
            outcome = self.engine.expire_entries();
        }
        match outcome {
            Poll::Ready(Ok(true)) => return Duration::ZERO,
            Poll::Ready(outcome) => {
                self.engine.report_upkeep(Chore::ExpireEntries, outcome.map(drop))
            }
            Poll::Pending => {
                self.add_chore(Chore::ExpireEntries, |engine| engine.expire_entries().map_ok(drop))
            }
        }
        self.next_expiry = Instant::now() + EXPIRY_PAUSE;
        EXPIRY_PAUSE
    }
}
