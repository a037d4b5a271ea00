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
/// A service that has run for this long has recovered, so its next error is news.
const LOG_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// Work that goes on in the background. A service is never told to stop: it ends with the process.
pub trait Service: Send + Sync + 'static {
    /// Names the service in the log, and names its thread.
    const NAME: &str;

    /// Returns whether the policy needs the service. While it does not, the service has no thread
    /// and no timer. This is called on the async runtime for every snapshot, so it must be quick.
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

/// Runs `service` whenever it is wanted, until the engine stops. After an error or a panic, the service
/// is restarted after a pause. An error is not logged again while it keeps repeating.
pub fn supervise<S: Service>(service: Arc<S>, mut snapshots: watch::Receiver<Arc<Snapshot>>) {
    tokio::spawn(async move {
        let mut last_error = None;
        loop {
            let started = Instant::now();
            let error = run_once(service.clone()).await.err().map(|cause| cause.to_string());
            if let Some(message) = &error {
                if error != last_error || started.elapsed() > LOG_AGAIN_AFTER {
                    warn!(service = S::NAME, "{message}");
                }
                tokio::time::sleep(RESTART_PAUSE).await;
            }
            last_error = error;
            let _ = snapshots.wait_for(|snapshot| service.is_wanted(snapshot)).await;
            let has_engine_stopped = snapshots.has_changed().is_err();
            if has_engine_stopped {
                return;
            }
        }
    });
}

/// A task of its own turns a panic into an error.
pub(super) async fn run_once(service: Arc<impl Service>) -> Result<()> {
    tokio::spawn(service.run()).await.context("a task stopped")?
}

/// Runs a service's blocking work on a thread of its own, and waits for the result.
pub async fn on_thread<S: Service>(service: Arc<S>, work: fn(&S) -> Result<()>) -> Result<()> {
    let (sender, result) = oneshot::channel();
    threads::spawn(S::NAME, move || drop(sender.send(work(&service))))?;
    result.await.map_err(|_| error!(Failed, "the thread {} has panicked", S::NAME))?
}
