//! The [`Engine`], and the order of the steps that take a change into the kernel and onto the disk.
//!
//! A step returns `Poll::Pending` to wait for its turn, a table or a time slice, and is then rerun.

mod confirm;
mod enforce;
mod expiry;
mod start;
mod transact;
mod upkeep;

use std::sync::Arc;

use xdpd_dataplane::{Dataplane, View};
use xdpd_policy::error::Result;
use xdpd_policy::{Layers, Policy};

use super::changes::{Receipt, RecentEdits};
use super::parts::{HostTracker, LastRunLog, Nics, Publisher, Storage};
use super::snapshot::Snapshot;
use crate::history::History;
use crate::state::State;
use crate::store::Store;

pub struct Engine {
    /// The state in force, the policy that it resolves to, and that policy's view in the kernel.
    state: State,
    policy: Arc<Policy>,
    view: Arc<View>,

    pub(super) host: HostTracker,
    pub(super) storage: Storage,
    history: History,
    pub(super) dataplane: Dataplane,
    nics: Nics,
    last_runs: LastRunLog,
    pub(super) recent_edits: RecentEdits,
    pub(super) publisher: Publisher,

    /// Whether the current job may swap tables. Edits that run between its attempts may not.
    has_turn: bool,
    /// The config that was read at startup, while it waits for an interface or for a list.
    waiting_config: Option<Layers>,
    /// Whether the latest change was rolled back because nobody confirmed it.
    timed_out: bool,
}

impl Engine {
    pub(super) fn state(&self) -> &State {
        &self.state
    }

    /// Runs `work` with the right to swap tables.
    pub(super) fn in_turn<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let had_turn = std::mem::replace(&mut self.has_turn, true);
        let outcome = work(self);
        self.has_turn = had_turn;
        outcome
    }

    /// Rereads the devices that are known to have changed. This must run before every swap, or the
    /// swap would think that our own links are gone, and detach them.
    fn refresh_devices(&mut self) -> Result<()> {
        self.host.mark_stale(Some(self.dataplane.take_touched_devices()));
        self.host.refresh()
    }

    /// Rereads the whole host, since the kernel announces no change of a CPU or an XDP link.
    pub(super) fn refresh_host(&mut self) -> Result<()> {
        self.host.mark_stale(None);
        self.refresh_devices()
    }

    /// Sends packets to the observer and the sampler only while a capture or a reader needs them.
    pub fn follow_readers(&mut self) {
        self.dataplane.refresh_selectors();
    }

    /// Gives access to the records that are stored beside the state, such as the guard's log.
    pub fn store(&mut self) -> &mut Store {
        &mut self.storage.store
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let problems = self.publisher.problems().chain(self.storage.problems());
        Snapshot {
            state: self.state.clone(),
            policy: self.policy.clone(),
            host: self.host.current().clone(),
            view: self.view.clone(),
            reload_error: self.publisher.reload_error.clone(),
            problems: self.nics.problems().chain(problems.cloned()).collect(),
            recent_edits: self.recent_edits.clone(),
        }
    }

    pub(super) fn publish(&self) {
        self.publisher.publish(self.snapshot());
    }

    fn finish(&self, mut receipt: Receipt) -> Receipt {
        receipt.condense();
        let confirm_by = self.state.pending.as_ref().map(|pending| pending.deadline);
        Receipt { revision: self.state.revision, confirm_by, ..receipt }
    }
}
