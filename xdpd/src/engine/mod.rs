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
use xdpd_abi::observe::Tap;

pub use change::Change;
pub use handle::Handle;
pub use nic::Nics;
pub use transact::Request;

use crate::dataplane::{Dataplane, Goal, OpenTap, Rehearsal, Scene, SetMap, View};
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
    /// `required` is absent when nobody asked, and so nobody could act on an error.
    AllAtOnce {
        required: Option<BTreeSet<DeviceName>>,
        prebuilt: Option<Box<SetMap>>,
    },
}

impl Way {
    fn tolerant() -> Self {
        Self::AllAtOnce { required: None, prebuilt: None }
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
                let (wanted, known) =
                    (host::nic::wanted(&policy, &self.host), self.nics.problems.clone());
                let errors = self.nics.set(&wanted, &self.host, &self.netlink, &mut self.store);
                let (is_requested, required) = (required.is_some(), &required.unwrap_or_default());
                let goal = Goal { policy: &policy, sets, host: &self.host, required, is_requested };
                match errors.into_iter().find(|it| is_requested && !known.contains(&it.message)) {
                    Some(error) => {
                        self.nics.problems = known;
                        Err(error)
                    }
                    None => self.dataplane.swap(&goal, prebuilt.map(|table| *table)),
                }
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

    pub fn open_tap(&mut self, tap: Tap) -> Result<OpenTap> {
        let tap = self.dataplane.open_tap(tap)?;
        self.follow_host(false).map(|()| tap)
    }

    /// Takes the copying out of the programs again, once no capture needs it.
    pub fn forget_closed_taps(&mut self) -> Result<()> {
        self.follow_host(false)
    }

    pub fn rehearse(&mut self, scene: &Scene) -> Result<Option<Rehearsal>> {
        self.dataplane.rehearse(scene, &self.host)
    }

    /// Returns a snapshot in which the host is as it is now.
    pub fn fresh_snapshot(&mut self) -> Result<Snapshot> {
        self.follow_host(false).map(|()| self.snapshot())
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
