//! What the API, the metrics and the signal handlers share.

use std::sync::{Mutex, PoisonError};

use sd_notify::NotifyState;
use xdpd_proto::v1::{ChangeResult, Status};

use crate::api::tls::Remote;
use crate::config::{self, Source};
use crate::engine::{Change, Handle, Request};
use crate::error::{Result, error};
use crate::listeners::Listeners;
use crate::policy::{Name, Time, check_known};
use crate::report;

pub struct Daemon {
    pub engine: Handle,
    pub remote: Remote,
    pub listeners: Listeners,
    pub source: Source,
    pub started_at: Time,
    /// Held while the TCP listener is brought in line with a config.
    pub switching: Mutex<()>,
}

impl Daemon {
    pub fn status(&self) -> Status {
        let stuck = self.engine.stuck_for().map(|time| {
            format!(
                "the engine has been stuck for {} s: the policy stays in force, but nothing changes \
                 or expires; if that goes on, restart xdpd",
                time.as_secs()
            )
        });
        let ready = stuck.is_none();
        let problems =
            stuck.into_iter().chain(self.remote.problem()).chain(self.listeners.problems());
        Status { ready, ..report::status(&self.engine.snapshot(), self.started_at, problems) }
    }

    /// Reads the config file, its lists and the certificates again. Blocks.
    pub fn reload(&self, request: Request) -> Result<ChangeResult> {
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
    pub fn reload_set(&self, name: Name, request: Request) -> Result<ChangeResult> {
        self.engine.transact_in_bulk(request, |request, layers| {
            check_known("set", &name, &layers.sets)?;
            let config = layers.sets[&name].config.clone().ok_or_else(|| {
                error!(Refused, "set {name} is not in the config file; use `xdpctl set load`")
            })?;
            let entries =
                config::read_set(&name, &config, 0, &config::open_file, &mut request.warnings)?;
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
