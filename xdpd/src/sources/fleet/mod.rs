//! The fleet: entries and rules that many hosts share through etcd.
//!
//! A change is written to etcd alone. Each host, the writer too, then takes it from its watch.

mod etcd;
mod follower;
mod link;
mod mirror;
mod presence;
mod records;
mod write;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use xdpd_policy::error::{Result, error};
use xdpd_proto::v1::{FleetLink, FleetStatus};

use crate::engine::{Handle, Snapshot};
use follower::{Bookmark, Follower};
use link::Link;

pub struct Fleet {
    engine: Handle,
    link: Arc<watch::Sender<Link>>,
}

impl Fleet {
    /// Blocks.
    pub fn open(engine: &Handle) -> Self {
        let link = Link { revision: Bookmark::read(engine).revision, ..Link::default() };
        Self { engine: engine.clone(), link: Arc::new(watch::Sender::new(link)) }
    }

    /// Follows the fleet that the config names, until the engine stops.
    pub async fn run(&self) {
        let mut snapshots = self.engine.snapshots();
        loop {
            let settings = snapshots.borrow().state.layers.file.fleet.clone();
            let is_outdated = |now: &Arc<Snapshot>| now.state.layers.file.fleet != settings;
            // A task of its own, since the client panics on some answers that it does not expect.
            let mut following = tokio::spawn({
                let (engine, link, settings) =
                    (self.engine.clone(), self.link.clone(), settings.clone());
                async move {
                    let Some(settings) = settings else { return std::future::pending().await };
                    Follower::new(engine, link).run(&settings).await
                }
            });
            let is_over = tokio::select! {
                waited = async { snapshots.wait_for(is_outdated).await.map(drop) } => waited.is_err(),
                () = async { drop((&mut following).await) } => {
                    link::lose(&self.link, "the client of etcd has failed");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            following.abort();
            let _ = following.await;
            if is_over {
                return;
            }
            self.link
                .send_modify(|link| *link = Link { revision: link.revision, ..Link::default() });
        }
    }

    /// This host's own view, with its problems. `None` if it is in no fleet.
    pub fn link(&self, now: &Snapshot) -> Option<(FleetLink, Vec<String>)> {
        let (settings, link) = (now.state.layers.file.fleet.as_ref()?, self.link.borrow());
        let own = FleetLink {
            name: etcd::host_name(settings),
            connected: link.is_connected,
            revision: link.revision as u64,
            endpoint: link.etcd.as_ref().map(|etcd| etcd.endpoint.clone()),
        };
        Some((own, link.problems(&now.policy)))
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
        // Its report may be a second old.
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
