//! Publishes the snapshots, and keeps the failures that they report.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tracing::warn;
use xdpd_policy::error::Result;

use crate::engine::snapshot::Snapshot;

/// Work that the engine queues for itself. Each kind is in the queue at most once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    FollowHost,
    ExpireEntries,
    ExpirePolicy,
    RenewSets,
}

#[derive(Default)]
pub struct Publisher {
    /// `None` during startup, when there are no readers yet.
    snapshots: Option<watch::Sender<Arc<Snapshot>>>,
    /// Why the config file is not what is running.
    pub reload_error: Option<String>,
    /// The error of each chore whose last run failed.
    chore_errors: BTreeMap<Chore, String>,
}

impl Publisher {
    pub fn start(&mut self, first: Snapshot) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.insert(watch::Sender::new(Arc::new(first))).subscribe()
    }

    pub fn publish(&self, snapshot: Snapshot) {
        if let Some(snapshots) = &self.snapshots {
            snapshots.send_replace(Arc::new(snapshot));
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.chore_errors.values()
    }

    pub fn has_failed(&self, chore: Chore) -> bool {
        self.chore_errors.contains_key(&chore)
    }

    /// Records how a chore ended, and logs each error once. Returns true if the problems changed.
    pub fn note_chore(&mut self, chore: Chore, outcome: Result<()>) -> bool {
        match outcome {
            Ok(()) => self.chore_errors.remove(&chore).is_some(),
            Err(cause) if self.chore_errors.get(&chore) == Some(&cause.message) => false,
            Err(cause) => {
                warn!("{cause}");
                self.chore_errors.insert(chore, cause.message);
                true
            }
        }
    }
}
