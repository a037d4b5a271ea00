//! The engine's own work: following the devices and the CPUs, and maintaining its tables.

use std::sync::Arc;
use std::task::{Poll, ready};

use xdpd_policy::Layers;
use xdpd_policy::error::Result;

use super::Engine;
use super::enforce::{Durability, Method};
use crate::engine::changes::{Change, Request, presence};
use crate::engine::parts::Chore;

impl Engine {
    /// Builds a new table of sets before the old one runs out of space for edits.
    pub fn renew_sets(&mut self) -> Poll<Result<()>> {
        if self.dataplane.sets_need_rebuild() {
            let (state, policy) = (self.state.clone(), self.policy.clone());
            ready!(self.enforce(state, policy, &Method::Renewal, Durability::Later))?;
            self.publish();
        }
        Poll::Ready(Ok(()))
    }

    pub fn collect_garbage(&mut self) {
        if self.storage.collect_garbage() {
            self.publish();
        }
    }

    /// Polled every second, because the kernel does not announce a CPU going online or offline.
    pub fn have_cpus_changed(&mut self) -> bool {
        !self.policy.pools.is_empty() && self.host.have_cpus_changed()
    }

    /// Adapts to devices and CPUs that have come or gone. `retry` repeats what a driver refused.
    pub fn follow_host(&mut self, retry: bool) -> Poll<Result<()>> {
        self.refresh_devices()?;
        ready!(self.apply_waiting_config());
        let host = self.host.current().clone();
        // Retry a failed attach once the device changes: a new MTU, or another program removed.
        let may_attach =
            self.view.unattached.keys().any(|name| self.host.has_changed_since_followed(name));
        let policy = host.complete(self.policy.clone());
        if !Arc::ptr_eq(&policy, &self.policy)
            || retry && self.dataplane.lacks_a_tc_program()
            || self.dataplane.is_outdated(&host)
            || (retry || may_attach) && self.dataplane.was_refused(&host)
        {
            ready!(self.enforce(self.state.clone(), policy, &Method::Upkeep, Durability::Later))?;
        } else {
            ready!(self.set_nics(&policy, false, Durability::Later))?;
            self.dataplane.follow_routes(&host);
            self.last_runs.record(&self.policy, &host, &self.view);
        }
        self.host.mark_followed(host);
        self.publish();
        Poll::Ready(Ok(()))
    }

    fn apply_waiting_config(&mut self) -> Poll<()> {
        let is_complete = |config: &Layers| {
            self.state.pending.is_none()
                && presence::check_required(&config.file.policy, self.host.current()).is_ok()
                && self.check_interfaces(&self.state.layers, config).is_ok()
                && self.state.layers.to_fetch_before(config).is_empty()
        };
        if let Some(config) = self.waiting_config.clone().filter(is_complete) {
            let (changes, caller) = (vec![Change::Reload(config)], "start".into());
            let mut request = Request { changes, caller, is_begun: true, ..Request::default() };
            let outcome = ready!(self.transact(&mut request));
            self.publisher.reload_error = outcome.err().map(|cause| cause.message);
            self.waiting_config = None;
        }
        Poll::Ready(())
    }

    pub fn report_upkeep(&mut self, chore: Chore, outcome: Result<()>) {
        if self.publisher.note_chore(chore, outcome) {
            self.publish();
        }
    }
}
