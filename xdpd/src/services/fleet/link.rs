//! The state of this host's connection to its fleet.

use tokio::sync::watch;
use tracing::{info, warn};
use xdpd_policy::Policy;
use xdpd_policy::error::one_line;

use super::etcd::{Etcd, FULL};

/// The maximum number of unapplied records that the status lists.
pub const MAX_NAMED: usize = 20;

#[derive(Clone, Default)]
pub struct Link {
    /// The current connection, or `None` between two connections.
    pub etcd: Option<Etcd>,
    /// Stays true while the follower fails over to the next member.
    pub is_connected: bool,
    pub outage: Option<String>,
    /// The revision of the latest change that is in force here.
    pub revision: i64,
    /// The revision of the latest event that is in force here. It is ahead of `revision` after a
    /// lease has ended, or after a deletion from a cluster that is full.
    pub latest_event: i64,
    /// Whether etcd is at its quota.
    pub is_full: bool,
    /// The id of a cluster that is gone, while this host still keeps its records.
    pub lost_cluster: Option<String>,
    /// Why some records are not in force.
    pub unapplied: Vec<String>,
    /// Why this host could not write its report for the other hosts.
    pub unreported: Option<String>,
}

impl Link {
    pub fn problems(&self, policy: &Policy) -> Vec<String> {
        let outage = self.outage.iter().map(|cause| outage(cause));
        let loss = self.lost_cluster.iter().map(|_| LOSS.to_owned());
        let left_out = self.unapplied.iter().chain(policy.left_out.iter().take(MAX_NAMED));
        let left_out =
            left_out.map(|cause| format!("fleet: not in force here: {}", one_line(cause)));
        let unreported =
            self.unreported.iter().map(|cause| format!("fleet: cannot report this host: {cause}"));
        let full = self.is_full.then(|| format!("fleet: {FULL}"));
        outage.chain(loss).chain(full).chain(left_out).chain(unreported).collect()
    }
}

pub const LOSS: &str = "fleet: the cluster has lost records, or is another one, so this host keeps what it \
    had; run `xdpctl fleet restore` to write that back, or `xdpctl fleet forget` to lift it everywhere";

fn outage(cause: &str) -> String {
    format!("fleet: not connected, so this host keeps what it had: {}", one_line(cause))
}

pub fn lose(link: &watch::Sender<Link>, cause: &str) {
    link.send_modify(|link| {
        if link.outage.replace(cause.into()).is_none() {
            warn!("{}", outage(cause));
        }
        (link.etcd, link.is_connected, link.unreported) = (None, false, None);
        link.is_full = false;
    });
}

pub fn connect(link: &watch::Sender<Link>, etcd: &Etcd) {
    link.send_modify(|link| {
        if !std::mem::replace(&mut link.is_connected, true) {
            info!(revision = link.revision, "fleet: connected to {}", etcd.endpoint);
        }
        link.outage = None;
    });
}

pub fn note_whether_full(link: &watch::Sender<Link>, is_full: bool) {
    let has_changed =
        link.send_if_modified(|link| std::mem::replace(&mut link.is_full, is_full) != is_full);
    if has_changed && is_full {
        warn!("fleet: {FULL}");
    }
}
