//! The way to reach the engine's thread.
//!
//! Reading and building a large list happens on the caller's thread. The engine only replays the
//! edits made meanwhile and swaps, so a ban never waits for someone else's load.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio::sync::{oneshot, watch};
use tracing::warn;
use xdpd_proto::v1::ChangeResult;

use super::draft::Draft;
use super::thread::{Job, Shared, run};
use super::{Change, Engine, Request, Snapshot};
use crate::error::{Context, Error, Result, error, one_line};
use crate::policy::Layers;
use crate::{dataplane, host};

#[derive(Clone)]
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    snapshots: watch::Receiver<Arc<Snapshot>>,
    shared: Arc<Shared>,
}

/// While this lives, the engine remembers every single edit for the load to keep.
pub struct RunningLoad {
    pub since: Instant,
    _counted: Arc<()>,
}

impl Handle {
    /// `on_exit` is dropped when the thread ends, for whatever reason.
    pub fn spawn(engine: Engine, on_exit: impl Send + 'static) -> Result<Self> {
        let ((jobs, queue), shared) = (mpsc::channel(), Arc::new(Shared::new()));
        let handle = Self { jobs, snapshots: engine.snapshots.subscribe(), shared: shared.clone() };
        let (watcher, jobs) = (shared.clone(), handle.jobs.clone());
        let changed = move || {
            if !watcher.has_news.swap(true, Ordering::SeqCst) {
                let _ = jobs.send(Job::LookAtHost);
            }
        };
        host::watch(changed).context("cannot listen to rtnetlink")?;
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let _on_exit = on_exit;
            run(engine, &queue, &shared);
        });
        thread.map(|_| handle).context("cannot start a thread")
    }

    /// For how long the engine has been at one job, if that is too long.
    pub fn stuck_for(&self) -> Option<Duration> {
        self.shared.stuck_for()
    }

    /// `age` is how long the client had been reading its list before it called.
    pub fn begin_load(&self, age: Duration) -> RunningLoad {
        let (_counted, now) = (self.shared.loads.clone(), Instant::now());
        RunningLoad { since: now.checked_sub(age).unwrap_or(now), _counted }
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
        let _one_at_a_time = self.shared.bulk.lock().unwrap_or_else(PoisonError::into_inner);
        complete(&mut request, &self.snapshot().state.layers)?;
        let now = self.snapshot();
        let mut draft = Draft::new(&now.state.layers, &now.host, &now.recent_edits);
        // If this fails, so will the engine's own attempt, which also logs it.
        let is_sound = request.changes.iter().all(|change| draft.apply(change).is_ok())
            && draft.layers.check_capacities(&now.policy).is_ok();
        if is_sound && !request.dry_run && !draft.layers.has_same_entries(&now.state.layers) {
            // What only removes goes ahead on a full disk, and its save is tried afterwards.
            if !request.changes.iter().all(Change::only_removes) {
                self.stage_lists(&draft.layers)?;
            }
            request.prebuilt = Some(Box::new(dataplane::build_sets(&draft.layers.sets)?));
        }
        drop(draft);
        self.call_blocking(|engine| engine.transact(request))
    }

    fn stage_lists(&self, layers: &Layers) -> Result<()> {
        let layers = layers.clone();
        for list in self.call_blocking(move |engine| engine.store.missing_lists(&layers))? {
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
