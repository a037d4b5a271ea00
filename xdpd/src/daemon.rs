//! The running daemon, as the API and the metrics see it.

use xdpd_policy::Time;
use xdpd_proto::v1::Status;

use crate::engine::Handle;
use crate::history::History;
use crate::report;
use crate::services::Services;
use crate::transport::Listeners;
use crate::transport::tls::TlsListener;

pub struct Daemon {
    pub engine: Handle,
    pub services: Services,
    pub remote: TlsListener,
    pub listeners: Listeners,
    pub history: History,
    pub started_at: Time,
}

impl Daemon {
    /// Blocks on the services' locks and on reading BPF maps, but never waits for the engine.
    pub fn status(&self) -> Status {
        let snapshot = self.engine.snapshot();
        let mut status = report::status(&snapshot, self.started_at);
        // The engine's problems are listed first, and those of the policy last.
        let policy_problems = std::mem::replace(&mut status.problems, snapshot.problems.clone());
        if let Some(time) = self.engine.stuck_for() {
            status.ready = false;
            status.problems.push(format!(
                "the engine has been stuck for {} s: the policy stays in force, but nothing changes \
                 or expires; if that goes on, restart xdpd",
                time.as_secs()
            ));
        }
        status.problems.extend(self.remote.problem().into_iter().chain(self.listeners.problems()));
        self.services.add_to_status(&snapshot, &mut status);
        status.problems.extend(self.history.problem().into_iter().chain(policy_problems));
        Status { degraded: !status.problems.is_empty(), ..status }
    }
}
