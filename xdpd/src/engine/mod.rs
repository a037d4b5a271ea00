//! The one thread that changes anything. Everyone else reads the snapshots that it publishes.

mod change;
mod draft;
mod draft_sets;
mod handle;
mod nic;
mod review;
mod start;
mod transact;
mod upkeep;

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;
use tracing::warn;

pub use change::Change;
pub use handle::Handle;
pub use nic::Nics;
pub use transact::Request;

use crate::dataplane::{Dataplane, Goal, SetMap, View};
use crate::error::Result;
use crate::host::{self, Host, Netlink};
use crate::policy::{DeviceName, Policy};
use crate::state::State;
use crate::store::Store;

/// How things stood after the latest change.
#[derive(Clone)]
pub struct Snapshot {
    pub state: State,
    pub policy: Arc<Policy>,
    pub host: Arc<Host>,
    pub view: View,
    /// Why the config file is not what is running.
    pub reload_error: Option<String>,
    /// What else has gone wrong.
    pub problems: Vec<String>,
}

pub struct Engine {
    state: State,
    policy: Arc<Policy>,
    host: Arc<Host>,
    store: Store,
    dataplane: Dataplane,
    netlink: Netlink,
    nics: Nics,
    snapshots: watch::Sender<Arc<Snapshot>>,
    reload_error: Option<String>,
    /// Why the last attempt to follow the clock or the host failed.
    upkeep_error: Option<String>,
    /// Whether the latest change was undone for want of a confirmation.
    timed_out: bool,
    has_garbage: bool,
}

/// How packets may see a change.
enum Way {
    EntryByEntry,
    AllAtOnce { required: BTreeSet<DeviceName>, prebuilt: Option<Box<SetMap>> },
}

impl Way {
    fn tolerant() -> Self {
        Self::AllAtOnce { required: BTreeSet::new(), prebuilt: None }
    }
}

impl Engine {
    fn look_at_host(&mut self) -> Result<()> {
        self.host = Arc::new(self.netlink.host()?);
        Ok(())
    }

    /// Puts a state in force, and makes it the engine's. After a failure the old one is in force.
    fn enforce(&mut self, state: State, policy: Arc<Policy>, way: Way) -> Result<()> {
        let sets = &state.layers.sets;
        let is_edit = matches!(way, Way::EntryByEntry);
        let enforced = match way {
            Way::EntryByEntry => self.dataplane.edit(&policy, sets, || self.netlink.host()),
            Way::AllAtOnce { required, prebuilt } => {
                let wanted = host::nic::wanted(&policy, &self.host);
                self.nics.set(&wanted, &self.host, &self.netlink, &mut self.store);
                let goal = Goal { policy: &policy, sets, host: &self.host, required: &required };
                self.dataplane.swap(&goal, prebuilt.map(|table| *table))
            }
        };
        let needs_tidying = !is_edit || !Arc::ptr_eq(&policy, &self.policy);
        if enforced.is_ok() {
            (self.state, self.policy) = (state, policy);
        }
        if needs_tidying {
            self.has_garbage = true;
            self.restore_nics().unwrap_or_else(|cause| warn!("{cause}"));
        }
        enforced
    }

    fn restore_nics(&mut self) -> Result<()> {
        self.look_at_host()?;
        let wanted = host::nic::wanted(&self.policy, &self.host);
        self.nics.restore_others(&wanted, &self.host, &self.netlink, &mut self.store)
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            state: self.state.clone(),
            policy: self.policy.clone(),
            host: self.host.clone(),
            view: self.dataplane.view(),
            reload_error: self.reload_error.clone(),
            problems: self.nics.problems.iter().chain(&self.upkeep_error).cloned().collect(),
        }
    }

    fn publish(&self) {
        self.snapshots.send_replace(Arc::new(self.snapshot()));
    }
}
