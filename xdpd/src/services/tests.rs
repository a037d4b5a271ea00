use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use xdpd_policy::error::bail;

use super::supervisor::{on_thread, restart_loop, run_once};
use super::*;

enum Broken {
    OnTheRuntime,
    OnItsThread,
}

impl Service for Broken {
    const NAME: &str = "broken";

    async fn run(self: Arc<Self>) -> Result<()> {
        match *self {
            Self::OnTheRuntime => panic!("on purpose"),
            Self::OnItsThread => on_thread(self, |_| panic!("on purpose")).await,
        }
    }
}

#[tokio::test]
async fn a_panic_reaches_the_supervisor_as_an_error() {
    for service in [Broken::OnTheRuntime, Broken::OnItsThread] {
        let cause = run_once(Arc::new(service)).await.unwrap_err();
        assert!(cause.message.contains("panicked"), "{cause}");
    }
}

const PAUSE: Duration = Duration::from_millis(20);
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
enum Ending {
    Success,
    Error,
    Panic,
}

/// A service whose every run reports to the test, and then ends as the test tells it to.
struct Scripted(mpsc::UnboundedSender<oneshot::Sender<Ending>>);

impl Service for Scripted {
    const NAME: &str = "scripted";

    async fn run(self: Arc<Self>) -> Result<()> {
        let (sender, ending) = oneshot::channel();
        self.0.send(sender).unwrap();
        match ending.await.unwrap() {
            Ending::Success => Ok(()),
            Ending::Error => bail!(Failed, "on purpose"),
            Ending::Panic => panic!("on purpose"),
        }
    }
}

struct Supervised {
    /// Stands in for the engine. Its snapshots say only whether the service is wanted.
    engine: watch::Sender<bool>,
    runs: mpsc::UnboundedReceiver<oneshot::Sender<Ending>>,
    task: JoinHandle<()>,
}

impl Supervised {
    fn start(is_wanted: bool, pause: Duration) -> Self {
        let ((engine, snapshots), (sender, runs)) =
            (watch::channel(is_wanted), mpsc::unbounded_channel());
        let service = Arc::new(Scripted(sender));
        let task = tokio::spawn(restart_loop(service, snapshots, |_, wanted| *wanted, pause));
        Self { engine, runs, task }
    }

    async fn next_run(&mut self) -> oneshot::Sender<Ending> {
        timeout(PATIENCE, self.runs.recv()).await.expect("no run began").expect("the loop ended")
    }
}

#[tokio::test]
async fn a_service_that_fails_or_panics_is_restarted_after_a_pause() {
    let mut supervised = Supervised::start(true, PAUSE);
    let mut run = supervised.next_run().await;
    for ending in [Ending::Error, Ending::Error, Ending::Panic, Ending::Panic] {
        let ended_at = Instant::now();
        run.send(ending).unwrap();
        run = supervised.next_run().await;
        assert!(ended_at.elapsed() >= PAUSE, "{ending:?}");
    }
}

#[tokio::test]
async fn a_service_runs_once_at_startup_and_then_only_when_wanted() {
    // A run that succeeds is followed by no pause, or `next_run` would time out.
    let mut supervised = Supervised::start(false, 2 * PATIENCE);
    supervised.next_run().await.send(Ending::Success).unwrap();
    assert!(timeout(PAUSE, supervised.runs.recv()).await.is_err());
    supervised.engine.send_replace(true);
    supervised.next_run().await;
}

#[tokio::test]
async fn a_service_is_not_restarted_once_the_engine_has_stopped() {
    for is_wanted in [true, false] {
        for ending in [Ending::Success, Ending::Error, Ending::Panic] {
            let mut supervised = Supervised::start(is_wanted, PAUSE);
            let run = supervised.next_run().await;
            drop(supervised.engine);
            run.send(ending).unwrap();
            timeout(PATIENCE, supervised.task).await.expect("the loop went on").unwrap();
            assert!(supervised.runs.try_recv().is_err(), "{ending:?}");
        }
    }
}
