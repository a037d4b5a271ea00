//! The daemon's life: take the locks, put the policy in force, then serve until told to stop.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::cli::Cli;
use crate::config::Source;
use crate::daemon::Daemon;
use crate::engine::{Engine, Handle, Request, Snapshot};
use crate::guard::Guard;
use crate::history::{self, History};
use crate::reload::Reloader;
use crate::sampling::Sampling;
use crate::sflow::Sflow;
use crate::sources::{self, Fleet, Pollers};
use crate::store::Store;
use crate::transport::socket::{self, SocketLock};
use crate::transport::tls::Remote;
use crate::{api, balance, events, metrics};
use xdpd_dataplane::PinDir;
use xdpd_host::capabilities;
use xdpd_policy::Time;
use xdpd_policy::error::{Context, Kind, Result, error, one_line};

fn runtime() -> Result<Runtime> {
    // The work is done by the engine and on blocking threads; these only move messages.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.context("cannot start the runtime")
}

pub fn serve(cli: &Cli) -> Result<()> {
    capabilities::require()?;
    let runtime = runtime()?;
    let listen = |kind| runtime.block_on(async { signal(kind) }).context("cannot handle signals");
    let hangups = listen(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);

    // A second daemon must touch nothing. No other trouble with a listener keeps the filter off.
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
    let engine =
        Engine::start(&source, pins, store, history.clone(), sources::fetch_for_first_start)?;

    let (engine_life, on_exit) = watch::channel(());
    let engine = Handle::spawn(engine, on_exit)?;
    let view = engine.snapshot().view.clone();
    // Without both tracepoints nothing proves a move safe, so the buckets stay where they are.
    if ["xdp_cpumap_enqueue", "xdp_cpumap_kthread"]
        .iter()
        .all(|name| view.tracepoints[name].is_none())
    {
        balance::spawn(&view.ledger)?;
    }
    drop(view);
    events::spawn(&engine)?;
    let (connections, incoming) = mpsc::channel(16);
    let remote = Arc::new(Remote::new(connections.clone(), runtime.handle().clone()));
    let reloader = Reloader::new(engine.clone(), remote.clone(), source);
    let (started_at, listeners) = (Time::now(), Default::default());
    let (sampling, guard, sflow) = (Sampling::new(&engine), Guard::open(&engine), Sflow::default());
    let (pollers, fleet) = (Pollers::open(&engine), Fleet::open(&engine));
    let daemon = Arc::new(Daemon {
        engine,
        reloader,
        remote,
        listeners,
        sampling,
        guard,
        sflow,
        history,
        pollers,
        fleet,
        started_at,
    });
    daemon.reloader.tend_remote();

    let outcome = runtime.block_on(async {
        if let Some(address) = cli.metrics_addr.0 {
            let listener = daemon.listeners.open("the metrics' port", move || metrics::bind(address));
            let daemon = daemon.clone();
            tokio::spawn(async move { metrics::serve(listener.await, daemon).await });
        }
        let local = daemon.listeners.open("the API's socket", || match &socket {
            Some(lock) => lock.listen(),
            None => socket.insert(SocketLock::take(&cli.socket)?).listen(),
        });
        spawn_tasks(&daemon, hangups);
        announce(&daemon);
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
    // An engine that is stuck is left behind, which is as safe as a crash.
    while !engine_life.is_closed() && daemon.engine.stuck_for().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    daemon.history.close();
    info!("stopped; the policy stays in force");
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}

fn spawn_tasks(daemon: &Arc<Daemon>, hangups: Signal) {
    let keep = |is_wanted, run| tokio::spawn(keep_running(daemon.clone(), is_wanted, run));
    keep(|now| now.policy.guard.is_on(), |it| it.guard.run(&it.sampling));
    keep(|now| now.policy.sflow.is_some(), |it| it.sflow.run(&it.engine, &it.sampling));
    keep(Pollers::are_wanted, |it| it.pollers.run());
    tokio::spawn(fetch_for_waiting_config(daemon.clone()));
    tokio::spawn(tend(daemon.clone(), hangups));
    let daemon = daemon.clone();
    tokio::spawn(async move { daemon.fleet.run().await });
}

fn announce(daemon: &Daemon) {
    let status = daemon.status();
    status.problems.iter().chain(&status.notes).for_each(|line| warn!("{}", one_line(line)));
    let attached = status.interfaces.iter().filter(|interface| interface.attached).count();
    info!(version = %status.version, revision = status.revision, attached, "ready");
    let _ = sd_notify::notify(&[NotifyState::Ready]);
}

/// Runs a blocking task at the start, to tidy up, and then whenever the config asks for it.
async fn keep_running(
    daemon: Arc<Daemon>,
    is_wanted: fn(&Snapshot) -> bool,
    run: fn(&Daemon) -> Result<()>,
) {
    let mut snapshots = daemon.engine.snapshots();
    loop {
        let daemon = daemon.clone();
        if let Err(cause) =
            spawn_blocking(move || run(&daemon)).await.context("a task stopped").flatten()
        {
            warn!("{cause}");
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        if snapshots.wait_for(|now| is_wanted(now)).await.is_err() {
            return;
        }
    }
}

/// A config that the start has held back for want of a list goes in force once that is fetched.
async fn fetch_for_waiting_config(daemon: Arc<Daemon>) {
    const MAX_PAUSE: Duration = Duration::from_secs(300);
    let mut pause = Duration::from_secs(1);
    loop {
        let daemon = daemon.clone();
        let attempt = move || daemon.reloader.fetch_for_waiting_config(&daemon.pollers);
        if !matches!(spawn_blocking(attempt).await, Ok(Err(_))) {
            return;
        }
        tokio::time::sleep(pause).await;
        pause = (2 * pause).min(MAX_PAUSE);
    }
}

/// Reloads on SIGHUP, and keeps the TCP listener as the config has it.
async fn tend(daemon: Arc<Daemon>, mut hangups: Signal) {
    let mut snapshots = daemon.engine.snapshots();
    let mut file = snapshots.borrow().state.layers.file.clone();
    loop {
        let is_hangup = tokio::select! {
            _ = hangups.recv() => true,
            _ = snapshots.wait_for(|now| !Arc::ptr_eq(&now.state.layers.file, &file)) => false,
            () = tokio::time::sleep(Duration::from_secs(2)), if file.api.is_some() || daemon.remote.problem().is_some() => false,
        };
        if snapshots.has_changed().is_err() {
            return;
        }
        file = snapshots.borrow().state.layers.file.clone();
        let daemon = daemon.clone();
        let _ = spawn_blocking(move || {
            if is_hangup {
                // The outcome is in the log and the status.
                let request = Request { caller: "SIGHUP".into(), ..Request::default() };
                let _ = daemon.reloader.reload(&daemon.pollers, request);
            }
            daemon.reloader.tend_remote();
        })
        .await;
    }
}
