//! The daemon's life: take the locks, put the policy in force, then serve until told to stop.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};
use xdpd_dataplane::PinDir;
use xdpd_host::capabilities;
use xdpd_policy::Time;
use xdpd_policy::error::{Context, Kind, Result, error, one_line};

use crate::api;
use crate::cli::Cli;
use crate::config::Source;
use crate::daemon::Daemon;
use crate::engine::{Engine, Handle};
use crate::history::{self, History};
use crate::metrics::Metrics;
use crate::services::supervisor::supervise;
use crate::services::{Services, feeds};
use crate::store::{self, Store};
use crate::transport::Listeners;
use crate::transport::socket::{self, SocketLock};
use crate::transport::tls::TlsListener;

pub fn serve(cli: &Cli) -> Result<()> {
    capabilities::require()?;
    // Two workers are enough: they only move messages, and other threads do the work.
    let runtime = runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.context("cannot start the runtime")?;
    let in_runtime = runtime.enter();
    let listen = |kind| signal(kind).context("cannot handle signals");
    let hangups = listen(SignalKind::hangup())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;

    // Stop if another daemon has the socket. Any other socket error must not prevent filtering.
    let mut socket = match SocketLock::take(&cli.socket) {
        Err(cause) if cause.kind == Kind::Conflict => return Err(cause),
        taken => taken.ok(),
    };
    let pins = PinDir::open(&cli.pin_dir)?;
    let mut store = Store::open(&cli.state_dir)?;
    if let Err(cause) = store.hand_over_history(|image| history::restore(&cli.state_dir, image)) {
        warn!("the backup's history was not restored: {cause}");
    }
    let source = Source::new(&cli.config, None);
    let stored_sets = store.saved().map(|state| state.layers.sets).unwrap_or_default();
    let history = History::open(&cli.state_dir, stored_sets)?;
    let engine = Engine::start(
        &source,
        pins,
        store,
        store::sources_path_in(&cli.state_dir),
        history.clone(),
        feeds::fetch_for_first_start,
    )?;

    let (engine_life, on_exit) = watch::channel(());
    let engine = Handle::spawn(engine, on_exit)?;
    let (connections, incoming) = mpsc::channel(16);
    let remote = TlsListener::new(connections.clone(), runtime.handle().clone());
    let started_at = Time::now();
    let services = Services::open(&engine, &remote, source, hangups)?;
    let listeners = Listeners::default();
    let daemon = Arc::new(Daemon { engine, services, remote, listeners, history, started_at });

    // Metrics is not in `Services`, because it reports on all the services in there.
    if let Some(address) = cli.metrics_addr.0 {
        supervise(Arc::new(Metrics::open(&daemon, address)), daemon.engine.snapshots());
    }
    let local = daemon.listeners.open("the API's socket", || match &socket {
        Some(lock) => lock.listen(),
        None => socket.insert(SocketLock::take(&cli.socket)?).listen(),
    });
    daemon.services.start(&daemon.engine);
    announce(&daemon);
    drop(in_runtime);

    let outcome = runtime.block_on(async {
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            () = engine_life.closed() => Err(error!(Failed, "the engine stopped")),
            () = async { socket::accept(local.await, connections).await } => Err(error!(Failed, "the API stopped")),
            stopped = api::serve(daemon.clone(), incoming) => stopped,
        }
    });
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    daemon.engine.stop();
    // Do not wait for a stuck engine. Exiting without it is as safe as a crash.
    while !engine_life.is_closed() && daemon.engine.stuck_for().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    // A failure has been logged.
    let _ = daemon.services.known_sources.save();
    daemon.services.attack_records.save_all();
    daemon.history.close();
    info!("stopped; the policy stays in force");
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

fn announce(daemon: &Daemon) {
    let status = daemon.status();
    status.problems.iter().chain(&status.notes).for_each(|line| warn!("{}", one_line(line)));
    let attached = status.interfaces.iter().filter(|interface| interface.attached).count();
    info!(version = %status.version, revision = status.revision, attached, "ready");
    let _ = sd_notify::notify(&[NotifyState::Ready]);
}
