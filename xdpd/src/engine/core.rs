//! What the engine holds, and how it shows that to readers.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use xdpd_policy::error::Result;
use xdpd_policy::{DeviceName, Layers, Policy};

use super::nic::Nics;
use super::recent_edits::RecentEdits;
use super::request::Receipt;
use super::snapshot::Snapshot;
use crate::history::History;
use crate::state::State;
use crate::store::Store;
use xdpd_dataplane::{Dataplane, Subject, View};
use xdpd_host::{Host, LastRun, LastRuns, News, Prober};

/// Work that the engine gives itself. Each is in the queue once at most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    FollowHost,
    ExpireEntries,
    ExpirePolicy,
    RenewSets,
}

pub struct Engine {
    pub(super) state: State,
    pub(super) policy: Arc<Policy>,
    pub(super) host: Arc<Host>,
    pub(super) news: Arc<News>,
    pub(super) prober: Prober,
    /// The host that the dataplane was last brought in line with.
    pub(super) followed_host: Arc<Host>,
    pub(super) store: Store,
    pub(super) history: History,
    /// Whether the store holds `state`.
    pub(super) is_saved: bool,
    pub(super) dataplane: Dataplane,
    pub(super) view: Arc<View>,
    /// Whether the work in hand may swap. Edits that come between its attempts may not.
    pub(super) has_turn: bool,
    pub(super) nics: Nics,
    pub(super) last_runs: LastRuns,
    pub(super) saved_last_runs: BTreeMap<DeviceName, LastRun>,
    pub(super) recent_edits: RecentEdits,
    pub(super) snapshots: watch::Sender<Arc<Snapshot>>,
    pub(super) reload_error: Option<String>,
    /// The config that was read at the start, and waits for an interface or for a list.
    pub(super) waiting_config: Option<Layers>,
    /// Why a chore failed the last time.
    pub(super) upkeep_errors: BTreeMap<Chore, String>,
    pub(super) disk_problem: Option<String>,
    /// Why unused data stays in the store.
    pub(super) garbage_problem: Option<String>,
    /// Whether the latest change was undone for want of a confirmation.
    pub(super) timed_out: bool,
    pub(super) has_garbage: bool,
}

impl Engine {
    /// Reads the devices that are known to have changed. A swap over an older view would take our
    /// own links for lost, and detach them.
    pub(super) fn look_at_news(&mut self) -> Result<()> {
        self.news.add(Some(self.dataplane.take_touched_devices()));
        self.host = self.prober.host_by(&self.news)?;
        Ok(())
    }

    /// Also finds what the kernel does not announce, such as a CPU or someone else's link.
    pub(super) fn look_at_host(&mut self) -> Result<()> {
        self.news.add(None);
        self.look_at_news()
    }

    /// Has packets go to the observer and the sampler only while a capture or a reader wants them.
    pub fn follow_readers(&mut self) {
        self.dataplane.refresh_selectors();
    }

    /// For the guard's log and the sources' bookmarks, which are no part of the state.
    pub fn store(&mut self) -> &mut Store {
        &mut self.store
    }

    pub fn subject(&self, interface: &DeviceName) -> Option<Subject> {
        self.dataplane.subject(interface)
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let own =
            self.upkeep_errors.values().chain(&self.disk_problem).chain(&self.garbage_problem);
        Snapshot {
            state: self.state.clone(),
            policy: self.policy.clone(),
            host: self.host.clone(),
            view: self.view.clone(),
            reload_error: self.reload_error.clone(),
            problems: self.nics.problems().chain(own.cloned()).collect(),
            recent_edits: self.recent_edits.clone(),
        }
    }

    pub(super) fn publish(&self) {
        self.snapshots.send_replace(Arc::new(self.snapshot()));
    }

    pub(super) fn finish(&self, mut receipt: Receipt) -> Receipt {
        receipt.condense();
        let confirm_by = self.state.pending.as_ref().map(|pending| pending.deadline);
        Receipt { revision: self.state.revision, confirm_by, ..receipt }
    }
}
