//! Puts a state in force and on disk, and keeps track of when the two differ.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tracing::{info, warn};
use xdpd_policy::error::{Kind, Result, error};
use xdpd_policy::{DeviceName, Policy};

use super::core::Engine;
use crate::state::State;
use xdpd_dataplane::{Dataplane, Goal, Wait};
use xdpd_host::nic::Wanted;

/// How packets may see a change.
pub enum Way {
    /// In place if that is quick, and otherwise as upkeep.
    EntryByEntry,
    /// All at once, and with an error unless these interfaces end up attached.
    Requested(BTreeSet<DeviceName>),
    /// All at once. Nobody asked, so nobody could act on an error.
    Upkeep,
    /// The same, with a new table of sets.
    Renewal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Saving {
    /// The change is refused unless it is durable.
    Required,
    /// The disk catches up when it can.
    Later,
}

impl Engine {
    /// Puts a state in force, and makes it the engine's. After a failure the old one is in force.
    ///
    /// While it is pending, packets see nothing of it. The caller starts again from the state of that
    /// later moment, so edits may come between.
    pub(super) fn enforce(
        &mut self,
        state: State,
        policy: Arc<Policy>,
        way: &Way,
        saving: Saving,
    ) -> Poll<Result<()>> {
        let has_failed_in_place = self.has_turn && self.dataplane.is_preparing();
        if matches!(way, Way::EntryByEntry)
            && !has_failed_in_place
            && let Some(edits) = self.dataplane.edits_towards(&state.layers.sets)
        {
            let mut fits = true;
            let (is_in_force, outcome) = self.save_after(&state, saving, |dataplane| {
                fits = dataplane.edit(&state.layers.sets, &edits);
                fits.then_some(()).ok_or_else(|| error!(Failed, "it takes a new table"))
            });
            if fits {
                return Poll::Ready(self.conclude(
                    is_in_force.then_some((state, policy)),
                    outcome,
                    way,
                    saving,
                ));
            }
        }
        if !self.has_turn {
            return Poll::Pending;
        }
        self.look_at_news()?;
        let (policy, none) = (self.host.with_aliases(policy), BTreeSet::new());
        let (required, is_requested) =
            if let Way::Requested(it) = way { (it, true) } else { (&none, false) };
        ready!(self.set_nics(&policy, is_requested, saving))?;
        self.preset_nics(&policy);
        // What a driver refuses is explained by its settings as they are now.
        self.look_at_news()?;
        let (host, last_runs) = (&self.host.clone(), &self.last_runs.clone());
        let (sets, renews_sets) = (&state.layers.sets, matches!(way, Way::Renewal));
        let goal =
            Goal { policy: &policy, sets, host, last_runs, required, is_requested, renews_sets };
        let plan = ready!(self.dataplane.prepare(&goal))?;
        let (is_in_force, outcome) = self.save_after(&state, saving, |it| it.swap(&goal, plan));
        if !is_in_force {
            // If the disk refused first, nothing else has the plan's programs swept up.
            self.dataplane.discard(());
        }
        self.announce_links();
        self.has_garbage = true;
        Poll::Ready(self.conclude(is_in_force.then_some((state, policy)), outcome, way, saving))
    }

    /// Also tells whether the work was done, which it may have been though the commit failed.
    fn save_after(
        &mut self,
        state: &State,
        saving: Saving,
        work: impl FnOnce(&mut Dataplane) -> Result<()>,
    ) -> (bool, Result<()>) {
        let mut is_done = false;
        let work = || work(&mut self.dataplane).map(|()| is_done = true);
        let outcome = match saving {
            Saving::Required => self.store.save_after(state, work),
            Saving::Later => work(),
        };
        (is_done, outcome)
    }

    /// Takes on what got into the kernel, or takes it out again if it could not be saved.
    fn conclude(
        &mut self,
        in_force: Option<(State, Arc<Policy>)>,
        outcome: Result<()>,
        way: &Way,
        saving: Saving,
    ) -> Result<()> {
        self.has_garbage |= outcome.is_err();
        let Some((state, policy)) = in_force else { return outcome };
        self.is_saved = saving == Saving::Required && outcome.is_ok()
            || self.is_saved && state.revision == self.state.revision;
        let (mut old, old_policy) = (
            std::mem::replace(&mut self.state, state),
            std::mem::replace(&mut self.policy, policy),
        );
        self.history.record(&self.state.layers.sets);
        let way = if matches!(way, Way::EntryByEntry) { way } else { &Way::Upkeep };
        let Err(cause) = outcome else {
            if matches!(way, Way::Upkeep) {
                self.note_last_runs();
                self.dataplane.discard((old, old_policy));
            }
            return Ok(());
        };
        // A commit that failed for another cause than room may yet be on the disk. A revision that
        // differs makes sure that the next save writes over it.
        old.revision += u64::from(cause.kind != Kind::Exhausted) * 2;
        let undone = self
            .wait_for(|engine| engine.enforce(old.clone(), old_policy.clone(), way, Saving::Later));
        self.catch_up_on_disk();
        // What cannot be undone stays, and is reported as not yet durable.
        undone.map_or(Ok(()), |()| Err(cause))
    }

    /// Takes work to its end on this thread, with everyone else waiting.
    pub(super) fn wait_for<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Poll<T>) -> T {
        let had_turn = std::mem::replace(&mut self.has_turn, true);
        loop {
            if let Poll::Ready(outcome) = attempt(self) {
                self.has_turn = had_turn;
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

    /// Takes a new view of the dataplane, and logs what has become of the interfaces.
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
        // A failure shows at the next look, which has to succeed before any swap.
        let _ = self.look_at_news();
        self.dataplane.follow_routes(&self.host);
    }

    /// Fails only if someone asked, and a setting fails that did not before.
    pub(super) fn set_nics(
        &mut self,
        policy: &Policy,
        is_requested: bool,
        saving: Saving,
    ) -> Poll<Result<()>> {
        let (wanted, needs_disk) = (Wanted::of(policy, &self.host), saving == Saving::Required);
        let error =
            self.nics.set(&wanted, &self.host, &mut self.prober, &mut self.store, needs_disk);
        error.map(|error| error.filter(|_| is_requested).map_or(Ok(()), Err))
    }

    /// Ends a turn, whatever came of it: takes back what the policy in force does not need.
    pub(super) fn settle(&mut self) -> Poll<()> {
        self.dataplane.abandon();
        let (wanted, problems) =
            (Wanted::of(&self.policy, &self.host), self.nics.problems().count());
        let restored =
            self.nics.restore_others(&wanted, &self.host, &mut self.prober, &mut self.store);
        if self.nics.problems().count() != problems {
            self.publish();
        }
        ready!(restored).unwrap_or_else(|cause| warn!("{cause}"));
        if self.dataplane.tidy_up(&self.host) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Saves what is in force, if the disk lacks it. A failure shows in the status until it is over.
    pub(super) fn catch_up_on_disk(&mut self) {
        let mut outcome = Ok(());
        if !self.is_saved {
            outcome = self.store.save(&self.state);
            self.is_saved = outcome.is_ok();
            self.has_garbage |= self.is_saved && self.disk_problem.is_some();
        }
        let outcome = outcome.and_then(|()| self.nics.catch_up_on_disk(&mut self.store));
        let outcome = outcome.and_then(|()| self.save_last_runs());
        let problem = match outcome {
            Ok(()) => self.store.check_spare_room().err().map(|cause| cause.message),
            Err(cause) => Some(format!(
                "what is in force is not yet durable, and a restart may undo it: {cause}"
            )),
        };
        if problem != self.disk_problem {
            match &problem {
                Some(problem) => warn!("{problem}"),
                None => info!("the disk has caught up, and has room"),
            }
            self.disk_problem = problem;
            self.publish();
        }
    }
}
