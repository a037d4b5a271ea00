//! Puts a state in force and on disk, and tracks when the disk lags behind the kernel.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tracing::{info, warn};
use xdpd_dataplane::{Dataplane, Goal, Wait};
use xdpd_host::nic::Wanted;
use xdpd_policy::error::{Kind, Result, error};
use xdpd_policy::{DeviceName, Policy};

use super::Engine;
use crate::state::State;
use crate::store::Store;

/// How a change is put in force.
pub enum Method {
    /// Edit the table of sets in place if that is quick, and otherwise act as `Upkeep`.
    EntryByEntry,
    /// Swap atomically on a caller's request, and fail unless these interfaces end up attached.
    Requested(BTreeSet<DeviceName>),
    /// Swap atomically. A failed attach is only reported, since there is no caller to act on it.
    Upkeep,
    /// Like `Upkeep`, but always with a new table of sets.
    Renewal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// The change is refused unless it is durable.
    Required,
    /// The change goes in force now, and is saved when the disk allows.
    Later,
}

impl Engine {
    /// Puts `state` in force and makes it current. After an error the old state is in force.
    ///
    /// While this is pending, packets see nothing of the change. Edits may run in between, so the
    /// caller must build `state` again from the engine's state for each attempt.
    pub(super) fn enforce(
        &mut self,
        state: State,
        policy: Arc<Policy>,
        method: &Method,
        durability: Durability,
    ) -> Poll<Result<()>> {
        let has_failed_in_place = self.has_turn && self.dataplane.is_preparing();
        if matches!(method, Method::EntryByEntry)
            && !has_failed_in_place
            && let Some(edits) = self.dataplane.edits_towards(&state.layers.sets)
        {
            let mut fits = true;
            let (is_in_force, outcome) = self.save_after(&state, durability, |dataplane| {
                fits = dataplane.edit(&state.layers.sets, &edits);
                fits.then_some(()).ok_or_else(|| error!(Failed, "it takes a new table"))
            });
            if fits {
                let in_force = is_in_force.then_some((state, policy));
                return Poll::Ready(self.conclude(in_force, outcome, method, durability));
            }
        }
        if !self.has_turn {
            return Poll::Pending;
        }
        self.refresh_devices()?;
        let (policy, none) = (self.host.current().complete(policy), BTreeSet::new());
        let (required, is_requested) =
            if let Method::Requested(names) = method { (names, true) } else { (&none, false) };
        ready!(self.set_nics(&policy, is_requested, durability))?;
        self.last_runs.preset_nics(&policy, &mut self.host);
        // Read the settings just made, so that a driver's refusal is explained correctly.
        self.refresh_devices()?;
        let (host, last_runs) = (&self.host.current().clone(), &self.last_runs.runs.clone());
        let (sets, renews_sets) = (&state.layers.sets, matches!(method, Method::Renewal));
        let goal =
            Goal { policy: &policy, sets, host, last_runs, required, is_requested, renews_sets };
        let plan = ready!(self.dataplane.prepare(&goal))?;
        let (is_in_force, outcome) =
            self.save_after(&state, durability, |dataplane| dataplane.swap(&goal, plan));
        if !is_in_force {
            // Free the plan's programs. If the save failed before the swap, nothing else would.
            self.dataplane.discard(());
        }
        self.announce_links();
        self.storage.note_garbage();
        let in_force = is_in_force.then_some((state, policy));
        Poll::Ready(self.conclude(in_force, outcome, method, durability))
    }

    /// Runs `work` and saves. The `bool` is whether `work` succeeded, even if the commit failed.
    fn save_after(
        &mut self,
        state: &State,
        durability: Durability,
        work: impl FnOnce(&mut Dataplane) -> Result<()>,
    ) -> (bool, Result<()>) {
        let mut is_done = false;
        let work = || work(&mut self.dataplane).map(|()| is_done = true);
        let outcome = match durability {
            Durability::Required => self.storage.store.save_after(state, work),
            Durability::Later => work(),
        };
        (is_done, outcome)
    }

    /// Adopts the state that reached the kernel, or undoes it there if it could not be saved.
    fn conclude(
        &mut self,
        in_force: Option<(State, Arc<Policy>)>,
        outcome: Result<()>,
        method: &Method,
        durability: Durability,
    ) -> Result<()> {
        if outcome.is_err() {
            self.storage.note_garbage();
        }
        let Some((state, policy)) = in_force else { return outcome };
        let is_unchanged = self.storage.is_saved && state.revision == self.state.revision;
        self.storage.is_saved =
            durability == Durability::Required && outcome.is_ok() || is_unchanged;
        let mut old = std::mem::replace(&mut self.state, state);
        let old_policy = std::mem::replace(&mut self.policy, policy);
        self.history.record(&self.state.layers.sets);
        let method = if matches!(method, Method::EntryByEntry) { method } else { &Method::Upkeep };
        let Err(cause) = outcome else {
            if matches!(method, Method::Upkeep) {
                self.last_runs.record(&self.policy, self.host.current(), &self.view);
                self.dataplane.discard((old, old_policy));
            }
            return Ok(());
        };
        // Unless the disk was full, the failed commit may still have been written. Skip to a new
        // revision, so that the next save is sure to overwrite that commit.
        old.revision += u64::from(cause.kind != Kind::Exhausted) * 2;
        let undone = self.wait_for(|engine| {
            engine.enforce(old.clone(), old_policy.clone(), method, Durability::Later)
        });
        self.catch_up_on_disk();
        // If the undo failed too, the change stays, and the status reports it as not yet durable.
        undone.map_or(Ok(()), |()| Err(cause))
    }

    /// Repeats `attempt` until it is ready, building on this thread. All other jobs wait meanwhile.
    pub(super) fn wait_for<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Poll<T>) -> T {
        loop {
            if let Poll::Ready(outcome) = self.in_turn(&mut attempt) {
                return outcome;
            }
            match self.dataplane.take_wait() {
                Some(Wait::Build(order)) => self.dataplane.accept(order()),
                Some(Wait::Grace) if !self.dataplane.reap() => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Some(Wait::Grace) | None => {}
            }
        }
    }

    /// Refreshes `self.view`, and logs the interfaces that were attached or failed to attach.
    fn announce_links(&mut self) {
        let before = std::mem::replace(&mut self.view, Arc::new(self.dataplane.view()));
        for (name, link) in &self.view.attached {
            if before.attached.get(name).is_none_or(|was| was.program_id != link.program_id) {
                info!("{name} is attached");
            }
        }
        for (name, why) in &self.view.unattached {
            if before.unattached.get(name) != Some(why) {
                warn!("{name} is not attached: {why}");
            }
        }
        // Ignore an error: a refresh runs again before the next swap, and must succeed then.
        let _ = self.refresh_devices();
        self.dataplane.follow_routes(self.host.current());
    }

    /// Applies the NIC settings. Fails only for a requested change, and only on a new error.
    pub(super) fn set_nics(
        &mut self,
        policy: &Policy,
        is_requested: bool,
        durability: Durability,
    ) -> Poll<Result<()>> {
        let (host, prober) = self.host.with_prober();
        let (wanted, needs_disk) = (Wanted::of(policy, host), durability == Durability::Required);
        let error = self.nics.set(&wanted, host, prober, &mut self.storage.store, needs_disk);
        error.map(|error| error.filter(|_| is_requested).map_or(Ok(()), Err))
    }

    /// Ends a turn, successful or not: undoes whatever the policy in force does not need.
    pub fn settle(&mut self) -> Poll<()> {
        self.dataplane.abandon();
        let (host, prober) = self.host.with_prober();
        let (wanted, problems) = (Wanted::of(&self.policy, host), self.nics.problems().count());
        let restored = self.nics.restore_others(&wanted, host, prober, &mut self.storage.store);
        if self.nics.problems().count() != problems {
            self.publish();
        }
        ready!(restored).unwrap_or_else(|cause| warn!("{cause}"));
        if self.dataplane.tidy_up(self.host.current()) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Saves whatever is in force but not on disk. The status shows a failure until a save works.
    pub fn catch_up_on_disk(&mut self) {
        let save_rest = |store: &mut Store| {
            self.nics.catch_up_on_disk(store).and_then(|()| self.last_runs.catch_up_on_disk(store))
        };
        if self.storage.catch_up(&self.state, save_rest) {
            self.publish();
        }
    }
}
