//! The lifecycle that all background services share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};
use tracing::warn;
use xdpd_policy::error::{Context, Result, error};
use xdpd_proto::v1::Status;

use crate::engine::Snapshot;
use crate::threads;

const RESTART_PAUSE: Duration = Duration::from_secs(2);
/// A service that has run for this long has recovered, so its next error is logged again.
const LOG_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// Work that goes on in the background. A service is never told to stop: it ends with the process.
pub trait Service: Send + Sync + 'static {
    /// Names the service in the log, and names its thread.
    const NAME: &str;

    /// Returns whether the policy needs the service. An unwanted service has no thread and no
    /// timer. This is called on the async runtime for every snapshot, so it must be quick.
    fn is_wanted(&self, _snapshot: &Snapshot) -> bool {
        true
    }

    /// Works until the service is no longer wanted. Work that blocks belongs in [`on_thread`].
    ///
    /// This is also called once at startup, wanted or not, so that a service can remove what an
    /// earlier daemon has left behind.
    fn run(self: Arc<Self>) -> impl Future<Output = Result<()>> + Send;

    /// Adds the service's problems, notes and fields to the daemon's status. This is called off
    /// the runtime. It must not wait for the engine, which may be stuck.
    fn add_to_status(&self, _snapshot: &Snapshot, _status: &mut Status) {}
}

/// Runs `service` whenever it is wanted, until the engine stops.
pub fn supervise<S: Service>(service: Arc<S>, snapshots: watch::Receiver<Arc<Snapshot>>) {
    let is_wanted = |service: &S, snapshot: &Arc<Snapshot>| service.is_wanted(snapshot);
    tokio::spawn(restart_loop(service, snapshots, is_wanted, RESTART_PAUSE));
}

/// Runs `service` until the sender of `snapshots` is dropped. After an error or a panic, waits for
/// `pause` before restarting it. A repeating error is logged once. The snapshot type is generic,
/// because a test cannot make a real snapshot without the kernel.
pub(super) async fn restart_loop<S: Service, T>(
    service: Arc<S>,
    mut snapshots: watch::Receiver<T>,
    is_wanted: fn(&S, &T) -> bool,
    pause: Duration,
) {
    let mut last_error = None;
    while snapshots.has_changed().is_ok() {
        let started = Instant::now();
        let error = run_once(service.clone()).await.err().map(|cause| cause.to_string());
        if let Some(message) = &error {
            if error != last_error || started.elapsed() > LOG_AGAIN_AFTER {
                warn!(service = S::NAME, "{message}");
            }
            tokio::time::sleep(pause).await;
        }
        last_error = error;
        let _ = snapshots.wait_for(|snapshot| is_wanted(&service, snapshot)).await;
    }
}

/// Runs the service in its own task, which turns a panic into an error.
pub(super) async fn run_once(service: Arc<impl Service>) -> Result<()> {
    tokio::spawn(service.run()).await.context("a task stopped")?
}

/// Runs a service's blocking work on a thread of its own, and waits for the result.
pub async fn on_thread<S: Service>(service: Arc<S>, work: fn(&S) -> Result<()>) -> Result<()> {
    let (sender, result) = oneshot::channel();
    threads::spawn(S::NAME, move || drop(sender.send(work(&service))))?;
    result.await.map_err(|_| error!(Failed, "the thread {} has panicked", S::NAME))?
}
