//! The one thread that changes anything. Everyone else reads the snapshots that it publishes.

mod change;
mod confirm;
mod draft;
mod draft_sets;
mod enforce;
mod handle;
mod lockout;
mod nic;
mod presence;
mod recent_edits;
mod review;
mod start;
mod thread;
mod transact;
mod upkeep;

use std::sync::Arc;

use tokio::sync::watch;
use xdpd_abi::observe::Tap;

pub use change::Change;
pub use handle::Handle;
pub use nic::Nics;
pub use transact::Request;

use crate::dataplane::{Dataplane, OpenTap, Rehearsal, Scene, View};
use crate::error::Result;
use crate::host::{Host, Prober};
use crate::policy::{DeviceName, Layers, Policy};
use crate::state::State;
use crate::store::Store;
use recent_edits::RecentEdits;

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
    recent_edits: RecentEdits,
}

impl Snapshot {
    /// What the policy calls the device that has this name or altname.
    pub fn interface_name(&self, name: &DeviceName) -> DeviceName {
        self.host.name_among(name, self.policy.interfaces.keys())
    }
}

pub struct Engine {
    state: State,
    policy: Arc<Policy>,
    host: Arc<Host>,
    /// Whether programs may have changed since `host` was read. A swap over such a view would take
    /// our own links for lost, and detach them.
    is_host_stale: bool,
    store: Store,
    /// Whether the store holds `state`.
    is_saved: bool,
    dataplane: Dataplane,
    prober: Prober,
    nics: Nics,
    recent_edits: RecentEdits,
    snapshots: watch::Sender<Arc<Snapshot>>,
    reload_error: Option<String>,
    /// The config that was read at the start, and waits for a required interface.
    waiting_config: Option<Layers>,
    /// Why the last attempt to follow the clock or the host failed.
    upkeep_error: Option<String>,
    disk_problem: Option<String>,
    /// Why unused data stays in the store.
    garbage_problem: Option<String>,
    /// Whether the latest change was undone for want of a confirmation.
    timed_out: bool,
    has_garbage: bool,
}

impl Engine {
    fn look_at_host(&mut self) -> Result<()> {
        (self.host, self.is_host_stale) = (self.prober.host()?, false);
        Ok(())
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
        let own = [&self.upkeep_error, &self.disk_problem, &self.garbage_problem];
        Snapshot {
            state: self.state.clone(),
            policy: self.policy.clone(),
            host: self.host.clone(),
            view: self.dataplane.view(),
            reload_error: self.reload_error.clone(),
            problems: self.nics.problems.iter().chain(own.into_iter().flatten()).cloned().collect(),
            recent_edits: self.recent_edits.clone(),
        }
    }

    fn publish(&self) {
        self.snapshots.send_replace(Arc::new(self.snapshot()));
    }
}
