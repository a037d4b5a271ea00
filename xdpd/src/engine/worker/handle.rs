//! The handle through which other threads send jobs to the engine and read its snapshots.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tracing::warn;
use xdpd_dataplane::CompiledInterface;
use xdpd_policy::DeviceName;
use xdpd_policy::error::{Error, Result, error, one_line};

use super::thread::{Job, Shared, Worker};
use super::turns::{Reply, Task};
use crate::engine::changes::{Receipt, Request};
use crate::engine::coordinator::Engine;
use crate::engine::snapshot::Snapshot;
use crate::threads;

/// Longer than the timeout of a host query, and well below systemd's watchdog timeout.
const STUCK_AFTER: Duration = Duration::from_secs(10);

type Answer<T> = oneshot::Receiver<Result<T>>;

#[derive(Clone)]
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    snapshots: watch::Receiver<Arc<Snapshot>>,
    pub(super) shared: Arc<Shared>,
}

impl Handle {
    /// Starts the engine's thread. `on_exit` is dropped when the thread ends, for whatever reason.
    pub fn spawn(mut engine: Engine, on_exit: impl Send + 'static) -> Result<Self> {
        let ((jobs, queue), shared) = (mpsc::channel(), Arc::new(Shared::new()));
        let snapshots = engine.publisher.start(engine.snapshot());
        let handle = Self { jobs, snapshots, shared: shared.clone() };
        let (watcher, jobs) = (shared.clone(), handle.jobs.clone());
        let changed = move || {
            if !watcher.has_news.swap(true, Ordering::SeqCst) {
                let _ = jobs.send(Job::LookAtHost);
            }
        };
        engine.host.watch(changed)?;
        let worker = Worker::new(engine, shared, handle.jobs.clone());
        threads::spawn("engine", move || {
            let _on_exit = on_exit;
            worker.run(&queue);
        })?;
        Ok(handle)
    }

    /// Returns how long the engine has been busy with one job, if that exceeds `STUCK_AFTER`.
    pub fn stuck_for(&self) -> Option<Duration> {
        Some(self.shared.heartbeat.lock().elapsed()).filter(|silence| *silence > STUCK_AFTER)
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.clone()
    }

    /// Tells the engine to stop once it has done the jobs that are already queued.
    pub fn stop(&self) {
        let _ = self.jobs.send(Job::Stop);
    }

    /// Queues `job`, which the engine calls repeatedly until it is ready.
    fn send<T: Send + 'static>(
        &self,
        kind: fn(Task) -> Job,
        mut job: impl FnMut(&mut Engine) -> Poll<Result<T>> + Send + 'static,
    ) -> Answer<T> {
        let (sender, answer) = oneshot::channel();
        let mut sender = Some(sender);
        let task = move |engine: &mut Engine| {
            job(engine).map(|outcome| {
                let sender = sender.take();
                Box::new(move |_: &mut Engine| drop(sender.map(|sender| sender.send(outcome))))
                    as Reply
            })
        };
        let _ = self.jobs.send(kind(Box::new(task)));
        answer
    }

    pub(super) fn submit(&self, mut request: Request) -> Answer<Receipt> {
        let kind = if request.is_single_edit() { Job::Edit } else { Job::InTurn };
        self.send(kind, move |engine| engine.transact(&mut request))
    }

    /// Carries out a request without building a table of sets on this thread first. Blocks.
    pub fn transact_blocking(&self, request: Request) -> Result<Receipt> {
        self.submit(request).blocking_recv().map_err(stopping)?
    }

    pub async fn confirm(&self, caller: String) -> Result<Receipt> {
        self.send(Job::InTurn, move |engine| engine.confirm(&caller)).await.map_err(stopping)?
    }

    pub async fn roll_back(&self, caller: String) -> Result<Receipt> {
        self.send(Job::InTurn, move |engine| engine.roll_back(&caller)).await.map_err(stopping)?
    }

    /// Makes the engine read the whole host again, and returns the resulting snapshot. Blocks.
    pub fn fresh_snapshot(&self) -> Result<Arc<Snapshot>> {
        self.call_blocking(Engine::refresh_host)?;
        let answer = self.send(Job::InTurn, |engine| engine.follow_host(false));
        answer.blocking_recv().map_err(stopping)??;
        Ok(self.snapshot())
    }

    /// Queues a quick job that does not change the policy, without waiting for it.
    pub fn post(&self, job: impl FnOnce(&mut Engine) + Send + 'static) {
        let _ = self.jobs.send(Job::Run(Box::new(job)));
    }

    pub fn call_blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        self.post(|engine| drop(sender.send(job(engine))));
        answer.blocking_recv().map_err(stopping)?
    }

    pub fn compiled_interface(&self, name: DeviceName) -> Result<Option<CompiledInterface>> {
        self.call_blocking(move |engine| Ok(engine.dataplane.compiled_interface(&name)))
    }

    /// Shows in the status that the config file was read and refused. Blocks.
    pub fn note_failed_reload(&self, cause: &Error) {
        let message = cause.message.clone();
        let _ = self.call_blocking(|engine| {
            warn!("the running policy stays: {}", one_line(&message));
            engine.publisher.reload_error = Some(message);
            engine.publish();
            Ok(())
        });
    }
}

pub(super) fn stopping(_: impl std::error::Error) -> Error {
    error!(Failed, "xdpd is stopping")
}
