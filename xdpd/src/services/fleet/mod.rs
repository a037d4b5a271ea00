//! The fleet: entries and rules that many hosts share through etcd.
//!
//! A change is written only to etcd. Every host, the writer included, then gets it by watching.

mod etcd;
mod follower;
mod link;
mod mirror;
mod presence;
mod records;
mod write;

use std::sync::Arc;

use tokio::sync::watch;
use xdpd_policy::error::{Result, bail, error};
use xdpd_proto::v1::{FleetLink, FleetStatus, Status};

use crate::engine::{Handle, Snapshot};
use crate::services::supervisor::Service;
use follower::{Bookmark, Follower};
use link::Link;

const CLIENT_FAILED: &str = "the client of etcd has failed";

pub struct Fleet {
    engine: Handle,
    link: watch::Sender<Link>,
}

impl Service for Fleet {
    const NAME: &str = "fleet";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        snapshot.state.layers.file.fleet.is_some()
    }

    /// Follows the fleet until its settings change.
    async fn run(self: Arc<Self>) -> Result<()> {
        let mut snapshots = self.engine.snapshots();
        let settings = snapshots.borrow().state.layers.file.fleet.clone();
        let Some(followed) = settings.clone() else { return Ok(()) };
        let is_outdated = |snapshot: &Arc<Snapshot>| snapshot.state.layers.file.fleet != settings;
        let (engine, link) = (self.engine.clone(), self.link.clone());
        // Run the etcd client in its own task: it panics on some answers, and we report an outage.
        let mut following =
            tokio::spawn(async move { Follower::new(engine, link).run(&followed).await });
        tokio::select! {
            _ = snapshots.wait_for(is_outdated) => following.abort(),
            _ = &mut following => {
                link::lose(&self.link, CLIENT_FAILED);
                bail!(Failed, "{CLIENT_FAILED}");
            }
        }
        let _ = following.await;
        self.link.send_modify(|link| *link = Link { revision: link.revision, ..Link::default() });
        Ok(())
    }

    fn add_to_status(&self, snapshot: &Snapshot, status: &mut Status) {
        if let Some((link, problems)) = self.link(snapshot) {
            status.fleet = Some(link);
            status.problems.extend(problems);
        }
    }
}

impl Fleet {
    /// Reads the stored revision. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let link = Link { revision: Bookmark::read(engine).revision, ..Link::default() };
        Self { engine: engine.clone(), link: watch::Sender::new(link) }
    }

    /// Returns this host's connection state and its problems, or `None` if it is in no fleet.
    fn link(&self, snapshot: &Snapshot) -> Option<(FleetLink, Vec<String>)> {
        let (settings, link) = (snapshot.state.layers.file.fleet.as_ref()?, self.link.borrow());
        let own = FleetLink {
            name: etcd::host_name(settings),
            connected: link.is_connected,
            revision: link.revision as u64,
            endpoint: link.etcd.as_ref().map(|etcd| etcd.endpoint.clone()),
        };
        Some((own, link.problems(&snapshot.policy)))
    }

    pub async fn status(&self) -> Result<FleetStatus> {
        let (own, mut problems) = self.link(&self.engine.snapshot()).ok_or_else(no_fleet)?;
        let mut listed = Default::default();
        if own.connected {
            match self.with_etcd(|etcd| async move { presence::hosts(&etcd).await }).await {
                Ok(found) => listed = found,
                Err(cause) => problems.push(format!("fleet: cannot list the hosts: {cause}")),
            }
        }
        let (revision, mut hosts) = listed;
        // This host's report in etcd may be a second old, so use the live values.
        if let Some(host) = hosts.iter_mut().find(|host| host.name == own.name) {
            (host.online, host.revision) = (true, own.revision);
            host.problems.clone_from(&problems);
        }
        Ok(FleetStatus { link: Some(own), problems, revision, hosts })
    }
}

fn no_fleet() -> xdpd_policy::error::Error {
    error!(Refused, "this host is in no fleet; add [fleet] to its config")
}
