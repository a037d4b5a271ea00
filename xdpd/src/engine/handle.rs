//! The engine's thread, and the way to reach it.
//!
//! Reading and building a large list happens on the caller's thread. The engine only replays the
//! edits made meanwhile and swaps, so a ban never waits for someone else's load.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use itertools::Itertools;
use sd_notify::NotifyState;
use tokio::sync::{oneshot, watch};
use tracing::warn;
use xdpd_proto::v1::ChangeResult;

use super::draft::Draft;
use super::{Change, Engine, Request, Snapshot};
use crate::dataplane;
use crate::error::{Context, Error, Result, error, one_line};
use crate::policy::{Layers, Time};

const TICK: Duration = Duration::from_secs(1);
const RETRY_TICKS: u32 = 10;
/// Expiries are gathered for this long, so that a stream of them does not fill the engine's time.
const EXPIRY_PAUSE: Duration = Duration::from_millis(100);

enum Job {
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
    LookAtHost,
    Stop,
}

#[derive(Clone)]
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    snapshots: watch::Receiver<Arc<Snapshot>>,
    /// Held while a large change is prepared: one at a time, and with its staged lists left alone.
    bulk: Arc<Mutex<()>>,
}

impl Handle {
    /// `on_exit` is dropped when the thread ends, for whatever reason.
    pub fn spawn(engine: Engine, on_exit: impl Send + 'static) -> Result<(Self, JoinHandle<()>)> {
        let (jobs, queue) = mpsc::channel();
        let handle = Self { jobs, snapshots: engine.snapshots.subscribe(), bulk: Arc::default() };
        let has_news = Arc::new(AtomicBool::new(true));
        let (flag, jobs) = (has_news.clone(), handle.jobs.clone());
        engine.netlink.watch(move || {
            if !flag.swap(true, Ordering::SeqCst) {
                let _ = jobs.send(Job::LookAtHost);
            }
        })?;
        let bulk = handle.bulk.clone();
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let _on_exit = on_exit;
            run(engine, &queue, &has_news, &bulk);
        });
        Ok((handle, thread.context("cannot start a thread")?))
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.clone()
    }

    /// The engine stops once it has done the jobs that came before.
    pub fn stop(&self) {
        let _ = self.jobs.send(Job::Stop);
    }

    fn send<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.jobs.send(Job::Run(Box::new(|engine| drop(reply.send(job(engine))))));
        answer
    }

    pub async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.send(job).await.map_err(stopping)?
    }

    /// Does not wait for the job, nor say how it went.
    pub fn post(&self, job: impl FnOnce(&mut Engine) -> Result<()> + Send + 'static) {
        drop(self.send(job));
    }

    pub fn call_blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.send(job).blocking_recv().map_err(stopping)?
    }

    /// Carries out a request, once `complete` has added what takes long to read. Blocks.
    pub fn transact_in_bulk(
        &self,
        mut request: Request,
        complete: impl FnOnce(&mut Request, &Layers) -> Result<()>,
    ) -> Result<ChangeResult> {
        let _one_at_a_time = self.bulk.lock().unwrap_or_else(PoisonError::into_inner);
        complete(&mut request, &self.snapshot().state.layers)?;
        let now = self.snapshot();
        let mut draft = Draft::new(&now.state.layers, &now.host);
        // If this fails, so will the engine's own attempt, which also logs it.
        let is_sound = request.changes.iter().all(|change| draft.apply(change).is_ok())
            && draft.layers.check_capacities(&now.policy).is_ok();
        if is_sound && !request.dry_run && !draft.layers.has_same_entries(&now.state.layers) {
            self.stage_lists(&draft.layers)?;
            request.prebuilt = Some(Box::new(dataplane::build_sets(&draft.layers.sets)?));
        }
        drop(draft);
        self.call_blocking(|engine| engine.transact(request))
    }

    fn stage_lists(&self, layers: &Layers) -> Result<()> {
        let layers = layers.clone();
        for list in self.call_blocking(move |engine| Ok(engine.store.missing_lists(&layers)))? {
            let digest = list.digest();
            for (position, (part, bytes)) in (0..).zip(list.packed()).with_position() {
                use itertools::Position::{Last, Only};
                self.call_blocking(move |engine| {
                    engine.has_garbage = true;
                    engine.store.stage(digest, part, &bytes, matches!(position, Last | Only))
                })?;
            }
        }
        Ok(())
    }

    pub async fn transact(&self, request: Request) -> Result<ChangeResult> {
        // These swap in a new table of sets, if they change any entry.
        let may_rebuild = request.changes.len() > 1
            || matches!(
                request.changes[..],
                [Change::DestroySet(_) | Change::Reset | Change::LoadSet { .. }]
            );
        if !may_rebuild {
            return self.call(|engine| engine.transact(request)).await;
        }
        let this = self.clone();
        let done =
            tokio::task::spawn_blocking(move || this.transact_in_bulk(request, |_, _| Ok(())));
        done.await.map_err(stopping)?
    }

    /// Shows in the status that the config file was read and refused. Blocks.
    pub fn note_failed_reload(&self, cause: &Error) {
        let message = cause.message.clone();
        let _ = self.call_blocking(|engine| {
            warn!("the running policy stays: {}", one_line(&message));
            engine.reload_error = Some(message);
            engine.publish();
            Ok(())
        });
    }
}

fn stopping(_: impl std::error::Error) -> Error {
    error!(Failed, "xdpd is stopping")
}

fn run(mut engine: Engine, queue: &mpsc::Receiver<Job>, has_news: &AtomicBool, bulk: &Mutex<()>) {
    let tick_length = sd_notify::watchdog_enabled().map_or(TICK, |limit| TICK.min(limit / 3));
    let (mut next_tick, mut next_expiry, mut ticks) = (Instant::now(), Instant::now(), 0u32);
    let mut needs_trim = false;
    loop {
        let is_tick = Instant::now() >= next_tick;
        let mut outcome = Ok(());
        let due = engine.state.next_deadline().map(|deadline| Time::now().until(deadline));
        if due == Some(Duration::ZERO) && Instant::now() >= next_expiry {
            outcome = engine.expire(Time::now());
            next_expiry = Instant::now() + if outcome.is_ok() { EXPIRY_PAUSE } else { TICK };
        }
        let retry = is_tick && (ticks % RETRY_TICKS == 0 || engine.upkeep_error.is_some());
        if has_news.swap(false, Ordering::SeqCst) || retry || is_tick && engine.have_cpus_changed()
        {
            outcome = outcome.and(engine.follow_host(retry));
        }
        if is_tick {
            (next_tick, ticks) = (Instant::now() + tick_length, ticks.wrapping_add(1));
            outcome = outcome.and(engine.catch_up_on_disk());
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
            && let Ok(_no_load_is_staging) = bulk.try_lock()
        {
            engine.has_garbage = engine.store.collect_garbage().unwrap_or(false);
            needs_trim = true;
            wait = Duration::ZERO;
        }
        match queue.recv_timeout(wait) {
            Ok(Job::Run(job)) => job(&mut engine),
            Ok(Job::LookAtHost) | Err(RecvTimeoutError::Timeout) => {}
            Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
