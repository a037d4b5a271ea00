//! What the API, the metrics and the signal handlers share.

use std::sync::Arc;

use xdpd_policy::Time;
use xdpd_proto::v1::Status;

use crate::engine::Handle;
use crate::reload::Reloader;
use crate::report;
use crate::transport::Listeners;
use crate::transport::tls::Remote;

pub struct Daemon {
    pub engine: Handle,
    pub reloader: Reloader,
    pub remote: Arc<Remote>,
    pub listeners: Listeners,
    pub started_at: Time,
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
}
