//! Puts a state in force and on disk, and keeps track of when the two differ.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::{info, warn};

use super::Engine;
use crate::dataplane::{Goal, SetMap};
use crate::error::{Kind, Result};
use crate::host::nic;
use crate::policy::{DeviceName, Policy};
use crate::state::State;

/// How packets may see a change.
pub enum Way {
    EntryByEntry,
    /// `required` is absent when nobody asked, and so nobody could act on an error.
    AllAtOnce {
        required: Option<BTreeSet<DeviceName>>,
        prebuilt: Option<Box<SetMap>>,
    },
}

impl Way {
    pub fn tolerant() -> Self {
        Self::AllAtOnce { required: None, prebuilt: None }
    }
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
    pub(super) fn enforce(
        &mut self,
        state: State,
        mut policy: Arc<Policy>,
        way: Way,
        saving: Saving,
    ) -> Result<()> {
        let is_edit = matches!(way, Way::EntryByEntry);
        let is_plain_edit = is_edit && Arc::ptr_eq(&policy, &self.policy);
        if !is_edit && self.is_host_stale {
            self.look_at_host()?;
        }
        if !is_plain_edit {
            policy = self.host.with_aliases(policy);
        }
        let (enforced, outcome) = self.switch_and_save(&state, &policy, way, saving);
        self.is_host_stale = true;
        self.has_garbage |= !is_plain_edit || outcome.is_err();
        let old = enforced.then(|| {
            self.is_saved = saving == Saving::Required && outcome.is_ok()
                || self.is_saved && state.revision == self.state.revision;
            (std::mem::replace(&mut self.state, state), std::mem::replace(&mut self.policy, policy))
        });
        if !is_plain_edit {
            self.restore_nics().unwrap_or_else(|cause| warn!("{cause}"));
        }
        match (old, outcome) {
            (Some((mut state, policy)), Err(cause)) => {
                // A commit that failed for another cause than room may yet be on the disk. A
                // revision that differs makes sure that the next save writes over it.
                state.revision += u64::from(cause.kind != Kind::Exhausted) * 2;
                let way = if is_edit { Way::EntryByEntry } else { Way::tolerant() };
                let undone = self.enforce(state, policy, way, Saving::Later);
                self.catch_up_on_disk();
                // What cannot be undone stays, and is reported as not yet durable.
                undone.map_or(Ok(()), |()| Err(cause))
            }
            (_, outcome) => outcome,
        }
    }

    /// Also tells whether the state got into the kernel, which it may have though its commit failed.
    fn switch_and_save(
        &mut self,
        state: &State,
        policy: &Arc<Policy>,
        way: Way,
        saving: Saving,
    ) -> (bool, Result<()>) {
        if let Way::AllAtOnce { required, .. } = &way
            && let Err(cause) = self.set_nics(policy, required.is_some(), saving)
        {
            return (false, Err(cause));
        }
        let (sets, mut enforced) = (&state.layers.sets, false);
        let switch = || {
            match way {
                Way::EntryByEntry => self.dataplane.edit(policy, sets, || self.prober.host())?,
                Way::AllAtOnce { required, prebuilt } => {
                    let (is_requested, required) =
                        (required.is_some(), &required.unwrap_or_default());
                    let goal = Goal { policy, sets, host: &self.host, required, is_requested };
                    self.dataplane.swap(&goal, prebuilt.map(|table| *table))?;
                }
            }
            enforced = true;
            Ok(())
        };
        let outcome = match saving {
            Saving::Required => self.store.save_after(state, switch),
            Saving::Later => switch(),
        };
        (enforced, outcome)
    }

    /// Fails only if someone asked, and a setting fails that did not before.
    pub(super) fn set_nics(
        &mut self,
        policy: &Policy,
        is_requested: bool,
        saving: Saving,
    ) -> Result<()> {
        let (wanted, known) = (nic::wanted(policy, &self.host), self.nics.problems.clone());
        let needs_disk = saving == Saving::Required;
        let errors =
            self.nics.set(&wanted, &self.host, &mut self.prober, &mut self.store, needs_disk);
        match errors.into_iter().find(|it| is_requested && !known.contains(&it.message)) {
            Some(error) => {
                self.nics.problems = known;
                Err(error)
            }
            None => Ok(()),
        }
    }

    fn restore_nics(&mut self) -> Result<()> {
        self.look_at_host()?;
        let wanted = nic::wanted(&self.policy, &self.host);
        self.nics.restore_others(&wanted, &self.host, &mut self.prober, &mut self.store)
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
