//! Holds the store, and tracks whether it lags behind the state in force and any disk problem.

use tracing::info;
use xdpd_policy::error::Result;

use crate::logging::note_problem;
use crate::state::State;
use crate::store::Store;

pub struct Storage {
    pub store: Store,
    /// Whether the store holds the state that is in force.
    pub is_saved: bool,
    /// Whether the store may hold data that no saved state uses.
    has_garbage: bool,
    pub disk_problem: Option<String>,
    garbage_problem: Option<String>,
}

impl Storage {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            is_saved: false,
            has_garbage: true,
            disk_problem: None,
            garbage_problem: None,
        }
    }

    pub fn note_garbage(&mut self) {
        self.has_garbage = true;
    }

    /// After a failure, garbage collection is due only when the caller allows a retry.
    pub fn is_collection_due(&self, may_retry: bool) -> bool {
        self.has_garbage && (may_retry || self.garbage_problem.is_none())
    }

    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.disk_problem.iter().chain(&self.garbage_problem)
    }

    /// Saves `state` if needed, then calls `save_rest`. Returns true if the problems changed.
    pub fn catch_up(
        &mut self,
        state: &State,
        save_rest: impl FnOnce(&mut Store) -> Result<()>,
    ) -> bool {
        let mut outcome = Ok(());
        if !self.is_saved {
            outcome = self.store.save(state);
            self.is_saved = outcome.is_ok();
            self.has_garbage |= self.is_saved && self.disk_problem.is_some();
        }
        let problem = match outcome.and_then(|()| save_rest(&mut self.store)) {
            Ok(()) => self.store.check_spare_room().err().map(|cause| cause.message),
            Err(cause) => Some(format!(
                "what is in force is not yet durable, and a restart may undo it: {cause}"
            )),
        };
        if problem.is_none() && self.disk_problem.is_some() {
            info!("the disk has caught up, and has room");
        }
        note_problem(&mut self.disk_problem, problem)
    }

    /// Deletes a little of the unused data. Returns true if the problems changed.
    pub fn collect_garbage(&mut self) -> bool {
        let outcome = self.store.collect_garbage();
        self.has_garbage = !matches!(outcome, Ok(false));
        let problem = outcome.err().map(|cause| format!("unused data stays on disk: {cause}"));
        note_problem(&mut self.garbage_problem, problem)
    }
}
