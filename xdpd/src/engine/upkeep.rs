//! What the engine does unasked: it follows the devices and the CPUs, and keeps its tables in shape.

use std::sync::Arc;
use std::task::{Poll, ready};

use tracing::warn;
use xdpd_policy::Layers;
use xdpd_policy::error::Result;

use super::change::Change;
use super::core::{Chore, Engine};
use super::enforce::{Saving, Way};
use super::presence;
use super::request::Request;

impl Engine {
    /// Builds a new table of sets before the old one has to refuse an edit.
    pub(super) fn renew_sets(&mut self) -> Poll<Result<()>> {
        if self.dataplane.has_worn_sets() {
            ready!(self.enforce(
                self.state.clone(),
                self.policy.clone(),
                &Way::Renewal,
                Saving::Later
            ))?;
            self.publish();
        }
        Poll::Ready(Ok(()))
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
            && !self.prober.ask(xdpd_host::online_cpus).is_ok_and(|it| it == self.host.online_cpus)
    }

    /// Takes up and lets go of devices and CPUs. `retry` tries again where a driver refused.
    pub(super) fn follow_host(&mut self, retry: bool) -> Poll<Result<()>> {
        self.look_at_news()?;
        ready!(self.apply_waiting_config());
        let (previous, host) = (self.followed_host.clone(), self.host.clone());
        // A change of MTU, or someone else's program leaving, may be what was in the way.
        let has_hope = self.view.unattached.keys().any(|it| previous.device(it) != host.device(it));
        let policy = host.with_aliases(self.policy.clone());
        if !Arc::ptr_eq(&policy, &self.policy)
            || retry && self.dataplane.lacks_a_tc_program()
            || self.dataplane.is_outdated(&host)
            || (retry || has_hope) && self.dataplane.was_refused(&host)
        {
            ready!(self.enforce(self.state.clone(), policy, &Way::Upkeep, Saving::Later))?;
        } else {
            ready!(self.set_nics(&policy, false, Saving::Later))?;
            self.dataplane.follow_routes(&host);
            self.note_last_runs();
        }
        self.followed_host = host;
        self.publish();
        Poll::Ready(Ok(()))
    }

    fn apply_waiting_config(&mut self) -> Poll<()> {
        let is_complete = |config: &Layers| {
            self.state.pending.is_none()
                && presence::check_required(&config.file.policy, &self.host).is_ok()
                && self.check_interfaces(&self.state.layers, config).is_ok()
                && self.state.layers.to_fetch_before(config).is_empty()
        };
        if let Some(config) = self.waiting_config.clone().filter(is_complete) {
            let (changes, caller) = (vec![Change::Reload(config)], "start".into());
            let mut request = Request { changes, caller, is_begun: true, ..Request::default() };
            let outcome = ready!(self.transact(&mut request));
            (self.reload_error, self.waiting_config) = (outcome.err().map(|it| it.message), None);
        }
        Poll::Ready(())
    }

    /// Shows a failure of upkeep in the status until it is over, and logs it once.
    pub(super) fn report_upkeep(&mut self, chore: Chore, outcome: Result<()>) {
        let is_news = match outcome {
            Ok(()) => self.upkeep_errors.remove(&chore).is_some(),
            Err(cause) if self.upkeep_errors.get(&chore) == Some(&cause.message) => false,
            Err(cause) => {
                warn!("{cause}");
                self.upkeep_errors.insert(chore, cause.message);
                true
            }
        };
        if is_news {
            self.publish();
        }
    }
}
