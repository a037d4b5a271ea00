//! Reads the config again, and keeps the TCP listener in line with it.

use std::sync::{Arc, Mutex, PoisonError};

use sd_notify::NotifyState;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Name, check_known};

use crate::config::{self, Source};
use crate::engine::{Change, Handle, Receipt, Request};
use crate::sources::{self, Pollers};
use crate::transport::tls::Remote;

pub struct Reloader {
    engine: Handle,
    remote: Arc<Remote>,
    source: Source,
    /// Held while the TCP listener is brought in line with a config.
    switching: Mutex<()>,
}

impl Reloader {
    pub fn new(engine: Handle, remote: Arc<Remote>, source: Source) -> Self {
        Self { engine, remote, source, switching: Mutex::default() }
    }

    /// Reads the config file, its lists and the certificates again. Blocks.
    pub fn reload(&self, pollers: &Pollers, request: Request) -> Result<Receipt> {
        let _switching = self.switching.lock().unwrap_or_else(PoisonError::into_inner);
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
            warnings.extend(sources::unreadable_secrets(&config.layers));
            pollers.fetch_and_reload(config.layers, Request { warnings, ..request })
        });
        if !dry_run {
            match (&outcome, prepared) {
                (Err(cause), _) => self.engine.note_failed_reload(cause),
                (Ok(_), prepared) => prepared.into_iter().for_each(|it| self.remote.switch(it)),
            }
            let _ = sd_notify::notify(&[NotifyState::Ready]);
        }
        outcome
    }

    /// Tries once to fetch what a config has been waiting for since the start, and to put that config
    /// in force. Succeeds too if there is no such config. Blocks.
    pub fn fetch_for_waiting_config(&self, pollers: &Pollers) -> Result<()> {
        let _switching = self.switching.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = self.engine.call_blocking(|engine| Ok(engine.waiting_config()))?;
        let running = self.engine.snapshot().state.layers.clone();
        let Some(config) = waiting.filter(|config| !running.to_fetch_before(config).is_empty())
        else {
            return Ok(());
        };
        let request = Request { caller: "start".into(), ..Request::default() };
        let outcome = pollers.fetch_and_reload(config, request).map(drop);
        outcome.inspect_err(|cause| self.engine.note_failed_reload(cause))
    }

    /// Reads one set's lists again, as the running config names them. Blocks.
    pub fn reload_set(&self, name: Name, request: Request) -> Result<Receipt> {
        self.engine.transact_in_bulk(request, |request, layers| {
            check_known("set", &name, &layers.sets)?;
            let config = layers.sets[&name].config.clone().ok_or_else(|| {
                error!(Refused, "set {name} is not in the config file; use `xdpctl set load`")
            })?;
            let entries =
                config::read_set(&name, &config, 0, &config::Disk, &mut request.warnings)?;
            request.changes.push(Change::ReloadSet { set: name, config, entries });
            Ok(())
        })
    }

    /// Keeps the TCP listener in line with the config in force. Blocks.
    pub fn tend_remote(&self) {
        if let Ok(_switching) = self.switching.try_lock() {
            self.remote.follow(self.engine.snapshot().state.layers.file.api.as_ref());
        }
    }
}
