//! Changes that must be confirmed in time: starting the wait, confirming, and rolling back.

use std::sync::Arc;
use std::task::{Poll, ready};

use tracing::info;
use xdpd_policy::error::{Result, bail, error};
use xdpd_policy::{Layers, Name, Time};

use super::Engine;
use super::enforce::{Durability, Method};
use crate::engine::changes::{Change, Receipt};
use crate::state::{Pending, State};

impl Engine {
    /// Starts a wait for confirmation. During a wait, only a [`Change::is_defence`] is allowed.
    pub(super) fn arrange_confirmation(
        &self,
        next: &mut State,
        changes: &[Change],
        seconds: u32,
    ) -> Result<()> {
        match &mut next.pending {
            None if seconds == 0 => {}
            None => next.pending = Some(Pending::begin(seconds, self.state.layers.clone())),
            Some(pending) if seconds == 0 && changes.iter().all(Change::is_defence) => {
                add_bans(&mut pending.before, changes);
            }
            Some(Pending { deadline, .. }) => bail!(
                Refused,
                "a change is waiting for confirmation until {deadline}, and only bans go through; \
                 run `xdpctl confirm` or `xdpctl rollback`"
            ),
        }
        Ok(())
    }

    pub fn confirm(&mut self, caller: &str) -> Poll<Result<Receipt>> {
        if self.timed_out {
            let cause = "too late: the change was rolled back; make it again with --confirm";
            return Poll::Ready(Err(error!(Refused, "{cause}")));
        }
        self.end_wait(caller, "confirm", |next| {
            next.pending = None;
            if next.has_rejected(&next.layers) {
                next.rejected = None;
            }
        })
    }

    pub fn roll_back(&mut self, caller: &str) -> Poll<Result<Receipt>> {
        self.end_wait(caller, "rollback", State::roll_back)
    }

    /// Ends the wait even on a full disk. If it is never saved, the stored deadline rolls back.
    fn end_wait(&mut self, caller: &str, what: &str, end: fn(&mut State)) -> Poll<Result<Receipt>> {
        let mut receipt = Receipt { changed: self.state.pending.is_some(), ..Default::default() };
        if receipt.changed {
            let mut next = State { revision: self.state.revision + 1, ..self.state.clone() };
            end(&mut next);
            if next.layers.is_same(&self.state.layers) {
                self.dataplane.discard(std::mem::replace(&mut self.state, next));
                self.storage.is_saved = false;
                self.storage.note_garbage();
            } else {
                next.layers.expire(Time::now());
                ready!(self.undo_pending(next))?;
            }
            info!(%caller, revision = self.state.revision, "{what}");
            self.catch_up_on_disk();
            receipt.warnings.extend(self.storage.disk_problem.clone());
            self.publish();
        } else {
            receipt.warnings.push("no change is waiting for confirmation".into());
        }
        Poll::Ready(Ok(self.finish(receipt)))
    }

    /// Puts `next` in force, which is the state with the pending change rolled back.
    pub(super) fn undo_pending(&mut self, next: State) -> Poll<Result<()>> {
        let policy = Arc::new(next.layers.resolve()?);
        let undoes_reload = self.state.awaits_confirmed_reload();
        ready!(self.enforce(next, policy, &Method::Upkeep, Durability::Later))?;
        if undoes_reload {
            self.publisher.reload_error = Some(rolled_back(&self.state));
        }
        Poll::Ready(Ok(()))
    }
}

pub fn rolled_back(state: &State) -> String {
    let path = state.layers.file.path.display();
    format!("{path} was rolled back; edit it, or run `xdpctl reload --confirm 60s` and confirm it")
}

/// Adds the bans in `changes` to `layers`, and returns whether any was new. Addresses in the
/// `exclude` of `layers` are still spared.
pub fn add_bans(layers: &mut Layers, changes: &[Change]) -> bool {
    let (block, mut is_news) = (layers.sets.entry(Name::block()).or_default(), false);
    for change in changes.iter().filter(|change| change.is_ban()) {
        let Change::AddEntries { holder, prefixes, hold, .. } = change else { continue };
        let entries = block.held_by_mut(holder);
        prefixes.iter().for_each(|&prefix| is_news |= entries.claim(prefix, hold));
    }
    is_news
}
