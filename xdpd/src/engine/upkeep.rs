//! What the engine does unasked: it follows the clock, the devices and the CPUs.

use std::sync::Arc;

use tracing::{info, warn};

use super::{Engine, Way};
use crate::error::Result;
use crate::host::{self, nic};
use crate::policy::Time;

impl Engine {
    /// Ends the entries, rules and unconfirmed change that are due. This must not wait for a disk
    /// with room, and need not: the stored deadlines have the same effect at the next start.
    pub(super) fn expire(&mut self, now: Time) -> Result<()> {
        let mut next = self.state.clone();
        next.expire(now);
        next.revision += 1;
        let policy = match next.layers.resolves_like(&self.state.layers) {
            true => self.policy.clone(),
            false => Arc::new(next.layers.resolve()?),
        };
        if next.pending.is_none() && self.state.pending.is_some() {
            let undoes_reload = self.state.awaits_confirmed_reload();
            self.look_at_host()?;
            self.enforce(next, policy, Way::tolerant())?;
            self.note_rollback(undoes_reload);
            self.timed_out = true;
            warn!(revision = self.state.revision, "no confirmation came, so the change was undone");
        } else {
            self.enforce(next, policy, Way::EntryByEntry)?;
        }
        self.publish();
        Ok(())
    }

    /// Brings the disk up to date, after an expiry or a save that failed.
    pub(super) fn catch_up_on_disk(&mut self) -> Result<()> {
        if self.store.saved().is_none_or(|saved| saved.revision != self.state.revision) {
            self.store.save(&self.state)?;
        }
        Ok(())
    }

    /// No event says that a CPU has come or gone, so this is asked every second.
    pub(super) fn have_cpus_changed(&self) -> bool {
        !self.policy.pools.is_empty()
            && host::online_cpus().is_ok_and(|online| online != self.host.online_cpus)
    }

    /// Takes up and lets go of devices and CPUs. `retry` tries again where a driver refused.
    pub(super) fn follow_host(&mut self, retry: bool) -> Result<()> {
        let before = self.dataplane.view();
        let previous = self.host.clone();
        self.look_at_host()?;
        // A change of MTU, or someone else's program leaving, may be what was in the way.
        let has_hope = before
            .unattached
            .keys()
            .any(|name| previous.devices.get(&**name) != self.host.devices.get(&**name));
        if self.dataplane.is_outdated(&self.host)
            || (retry || has_hope) && self.dataplane.was_refused(&self.host)
        {
            self.enforce(self.state.clone(), self.policy.clone(), Way::tolerant())?;
        } else if self.host != previous {
            let wanted = nic::wanted(&self.policy, &self.host);
            self.nics.set(&wanted, &self.host, &self.netlink, &mut self.store);
        }
        let after = self.dataplane.view();
        for name in after.attached.keys().filter(|name| !before.attached.contains_key(*name)) {
            info!("{name} is attached");
        }
        for (name, why) in &after.unattached {
            if before.unattached.get(name) != Some(why) {
                warn!("{name} is not attached: {why}");
            }
        }
        self.publish();
        Ok(())
    }

    /// Shows a failure of upkeep in the status until it is over, and logs it once.
    pub(super) fn report_upkeep(&mut self, outcome: Result<()>) {
        let error = outcome.err().map(|cause| cause.message);
        if error != self.upkeep_error {
            error.iter().for_each(|error| warn!("{error}"));
            self.upkeep_error = error;
            self.publish();
        }
    }
}
