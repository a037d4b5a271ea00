//! Reads the config again, and keeps the TCP listener in line with it.

use std::sync::{Arc, Mutex, PoisonError};

use sd_notify::NotifyState;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Name, check_known};

use crate::config::{self, Source};
use crate::engine::{Change, Handle, Receipt, Request};
use crate::sources;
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
    pub fn reload(&self, request: Request) -> Result<Receipt> {
        let _switching = self.switching.lock().unwrap_or_else(PoisonError::into_inner);
        let (dry_run, mut prepared) = (request.dry_run, None);
        if !dry_run {
            let now = NotifyState::monotonic_usec_now();
            let _ = now.and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now]));
        }
        let outcome = self.engine.transact_in_bulk(request, |request, running| {
            let config = self.source.load()?;
            let file = &config.layers.file;
            let remote = self.remote.prepare(file.api.as_ref(), running.file.api.as_ref());
            prepared = Some(remote.map_err(|cause| config::locate(file, cause))?);
            request.warnings = config.warnings;
            request.warnings.extend(sources::unreadable_secrets(&config.layers));
            request.changes.push(Change::Reload(config.layers));
            Ok(())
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
