//! Reloads the config, on SIGHUP or an API call, and keeps the TLS listener in sync with it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tokio::signal::unix::Signal;
use tokio::time::sleep;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Name, check_known};

use super::feeds::Feeds;
use super::supervisor::Service;
use crate::config::{self, Source};
use crate::engine::{Change, Handle, Receipt, Request};
use crate::threads::blocking;
use crate::transport::secrets::unreadable_secrets;
use crate::transport::tls::TlsListener;

const LISTENER_CHECK: Duration = Duration::from_secs(2);
const MAX_FETCH_PAUSE: Duration = Duration::from_secs(300);

pub struct Reloader {
    engine: Handle,
    feeds: Arc<Feeds>,
    remote: TlsListener,
    source: Source,
    hangups: tokio::sync::Mutex<Signal>,
    /// Held during a reload, and while the TLS listener is brought in line with a config.
    switching: Mutex<()>,
}

impl Service for Reloader {
    const NAME: &str = "reload";

    async fn run(self: Arc<Self>) -> Result<()> {
        tokio::try_join!(self.retry_waiting_config(), self.follow_signals_and_config()).map(drop)
    }
}

impl Reloader {
    /// Also opens the TLS listener, if the config has one. Blocks.
    pub fn open(
        engine: &Handle,
        feeds: &Arc<Feeds>,
        remote: &TlsListener,
        source: Source,
        hangups: Signal,
    ) -> Self {
        remote.follow(engine.snapshot().state.layers.file.api.as_ref());
        let (engine, feeds, remote) = (engine.clone(), feeds.clone(), remote.clone());
        Self { engine, feeds, remote, source, hangups: hangups.into(), switching: Mutex::default() }
    }

    /// If startup held the config back for lack of its allow lists, retries their download.
    async fn retry_waiting_config(self: &Arc<Self>) -> Result<()> {
        let mut pause = Duration::from_secs(1);
        loop {
            let this = self.clone();
            if blocking(move || Ok(this.fetch_for_waiting_config().is_ok())).await? {
                return Ok(());
            }
            sleep(pause).await;
            pause = (2 * pause).min(MAX_FETCH_PAUSE);
        }
    }

    async fn follow_signals_and_config(self: &Arc<Self>) -> Result<()> {
        let mut hangups = self.hangups.lock().await;
        let mut snapshots = self.engine.snapshots();
        let mut file = snapshots.borrow().state.layers.file.clone();
        loop {
            let is_hangup = tokio::select! {
                _ = hangups.recv() => true,
                _ = snapshots.wait_for(|new| !Arc::ptr_eq(&new.state.layers.file, &file)) => false,
                () = sleep(LISTENER_CHECK), if file.api.is_some() || self.remote.problem().is_some() => false,
            };
            if snapshots.has_changed().is_err() {
                return Ok(());
            }
            file = snapshots.borrow().state.layers.file.clone();
            let this = self.clone();
            blocking(move || {
                if is_hangup {
                    // The outcome is in the log and the status.
                    let _ = this.reload(Request { caller: "SIGHUP".into(), ..Request::default() });
                }
                if let Some(_switching) = this.switching.try_lock() {
                    this.remote.follow(this.engine.snapshot().state.layers.file.api.as_ref());
                }
                Ok(())
            })
            .await?;
        }
    }

    /// Reads the config file, its lists and the certificates again. Blocks.
    pub fn reload(&self, request: Request) -> Result<Receipt> {
        let _switching = self.switching.lock();
        let (dry_run, mut prepared) = (request.dry_run, None);
        if !dry_run {
            let now = NotifyState::monotonic_usec_now();
            let _ = now.and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now]));
        }
        let outcome = self.source.load().and_then(|config| {
            let (file, running) =
                (&config.layers.file, self.engine.snapshot().state.layers.file.clone());
            let remote = self.remote.prepare(file.api.as_ref(), running.api.as_ref());
            prepared = Some(remote.map_err(|cause| config::locate(file, cause))?);
            let mut warnings = config.warnings;
            warnings.extend(unreadable_secrets(&config.layers));
            self.feeds.fetch_and_reload(config.layers, Request { warnings, ..request })
        });
        if !dry_run {
            match (&outcome, prepared) {
                (Err(cause), _) => self.engine.note_failed_reload(cause),
                (Ok(_), prepared) => prepared.into_iter().for_each(|tls| self.remote.switch(tls)),
            }
            let _ = sd_notify::notify(&[NotifyState::Ready]);
        }
        outcome
    }

    /// Tries once to fetch the lists that the waiting config lacks, and to put that config in
    /// force. Also succeeds if no config is waiting. Blocks.
    fn fetch_for_waiting_config(&self) -> Result<()> {
        let _switching = self.switching.lock();
        let waiting = self.engine.call_blocking(|engine| Ok(engine.waiting_config()))?;
        let running = self.engine.snapshot().state.layers.clone();
        let Some(config) = waiting.filter(|config| !running.to_fetch_before(config).is_empty())
        else {
            return Ok(());
        };
        let request = Request { caller: "start".into(), ..Request::default() };
        let outcome = self.feeds.fetch_and_reload(config, request).map(drop);
        outcome.inspect_err(|cause| self.engine.note_failed_reload(cause))
    }

    /// Reads a set's list files again, as the running config names them, and polls its feeds.
    pub fn reload_set(&self, name: Name, request: Request) -> Result<Receipt> {
        let dry_run = request.dry_run;
        let mut receipt = self.engine.transact_in_bulk(request, |request, layers| {
            check_known("set", &name, &layers.sets)?;
            let config = layers.sets[&name].config.clone().ok_or_else(|| {
                error!(Refused, "set {name} is not in the config file; use `xdpctl set load`")
            })?;
            let entries =
                config::read_set(&name, &config, 0, &config::Disk, &mut request.warnings)?;
            request.changes.push(Change::ReloadSet { set: name.clone(), config, entries });
            Ok(())
        })?;
        self.feeds.refresh(&name, dry_run, &mut receipt).map(|()| receipt)
    }
}
