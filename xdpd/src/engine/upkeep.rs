//! What the engine does unasked: it follows the clock, the devices and the CPUs.

use std::sync::Arc;

use tracing::{info, warn};

use super::enforce::{Saving, Way};
use super::{Change, Engine, Request, presence};
use crate::error::Result;
use crate::host;
use crate::policy::{Layers, Time};
use crate::state::Pending;

impl Engine {
    /// Ends the entries, rules and unconfirmed change that are due. This must not wait for a disk
    /// with room, and need not: the stored deadlines have the same effect at the next start.
    pub(super) fn expire(&mut self, now: Time) -> Result<()> {
        let mut next = self.state.clone();
        next.expire(now);
        next.revision += 1;
        if next.pending.is_none() && self.state.pending.is_some() {
            self.undo_pending(next)?;
            self.timed_out = true;
            warn!(revision = self.state.revision, "no confirmation came, so the change was undone");
        } else {
            let policy = match next.layers.resolves_like(&self.state.layers) {
                true => self.policy.clone(),
                false => Arc::new(next.layers.resolve()?),
            };
            self.enforce(next, policy, Way::EntryByEntry, Saving::Later)?;
        }
        self.publish();
        Ok(())
    }

    /// Keeps the stored deadline of a pending change true after a step of the wall clock.
    pub(super) fn follow_clock(&mut self) {
        if self.state.pending.as_mut().is_some_and(Pending::follow_clock) {
            self.is_saved = false;
            self.publish();
        }
    }

    /// Deletes a little of the store's unused data. A failure shows in the status until it is over.
    pub(super) fn collect_garbage(&mut self) {
        let outcome = self.store.collect_garbage();
        self.has_garbage = !matches!(outcome, Ok(false));
        let problem = outcome.err().map(|cause| format!("unused data stays on disk: {cause}"));
        if problem != self.garbage_problem {
            problem.iter().for_each(|problem| warn!("{problem}"));
            self.garbage_problem = problem;
            self.publish();
        }
    }

    /// No event says that a CPU has come or gone, so this is asked every second.
    pub(super) fn have_cpus_changed(&mut self) -> bool {
        !self.policy.pools.is_empty()
            && !self.prober.ask(host::online_cpus).is_ok_and(|it| it == self.host.online_cpus)
    }

    /// Takes up and lets go of devices and CPUs. `retry` tries again where a driver refused.
    pub(super) fn follow_host(&mut self, retry: bool) -> Result<()> {
        let before = self.dataplane.view();
        let previous = self.host.clone();
        self.look_at_host()?;
        self.apply_waiting_config();
        // A change of MTU, or someone else's program leaving, may be what was in the way.
        let has_hope =
            before.unattached.keys().any(|name| previous.device(name) != self.host.device(name));
        let policy = self.host.with_aliases(self.policy.clone());
        if !Arc::ptr_eq(&policy, &self.policy)
            || self.dataplane.is_outdated(&self.host)
            || (retry || has_hope) && self.dataplane.was_refused(&self.host)
        {
            self.enforce(self.state.clone(), policy, Way::tolerant(), Saving::Later)?;
        } else if self.host != previous {
            self.set_nics(&policy, false, Saving::Later)?;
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

    fn apply_waiting_config(&mut self) {
        let is_complete = |config: &mut Layers| {
            self.state.pending.is_none()
                && presence::check_required(&config.file.policy, &self.host).is_ok()
        };
        if let Some(config) = self.waiting_config.take_if(is_complete) {
            let changes = vec![Change::Reload(config)];
            let request = Request { changes, caller: "start".into(), ..Request::default() };
            self.reload_error = self.transact(request).err().map(|cause| cause.message);
        }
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
