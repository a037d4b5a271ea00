//! What the API, the metrics and the signal handlers share.

use std::sync::Arc;

use xdpd_policy::Time;
use xdpd_proto::v1::Status;

use crate::engine::Handle;
use crate::guard::Guard;
use crate::history::History;
use crate::reload::Reloader;
use crate::report;
use crate::sampling::Sampling;
use crate::sflow::Sflow;
use crate::sources::{Fleet, Pollers};
use crate::transport::Listeners;
use crate::transport::tls::Remote;

pub struct Daemon {
    pub engine: Handle,
    pub reloader: Reloader,
    pub remote: Arc<Remote>,
    pub listeners: Listeners,
    pub sampling: Arc<Sampling>,
    pub guard: Guard,
    pub sflow: Sflow,
    pub history: History,
    pub pollers: Pollers,
    pub fleet: Fleet,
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
        let (ready, now) = (stuck.is_none(), self.engine.snapshot());
        let problems =
            stuck.into_iter().chain(self.remote.problem()).chain(self.listeners.problems());
        let problems = problems.chain(self.guard.problems(&now)).chain(self.sflow.problem());
        let ((feeds, of_feeds), (fleet, of_fleet)) =
            (self.pollers.status(&now), self.fleet.link(&now).unzip());
        let problems = problems
            .chain(of_feeds)
            .chain(of_fleet.unwrap_or_default())
            .chain(self.history.problem());
        let mut status =
            Status { ready, feeds, fleet, ..report::status(&now, self.started_at, problems) };
        let attacks = self.guard.attacks().into_iter();
        status.notes.extend(attacks.map(|it| {
            format!(
                "{} is under attack since {}; see `xdpctl guard status`",
                it.interface, it.started_at
            )
        }));
        status.notes.extend(self.guard.webhook_failure(&now));
        status
    }
}
