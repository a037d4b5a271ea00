//! Ends the entries, rules and unconfirmed change that are due.
//!
//! This must not wait for a disk with room, and need not: the stored deadlines have the same effect
//! at the next start.

use std::sync::Arc;
use std::task::{Poll, ready};

use tracing::warn;
use xdpd_policy::Time;
use xdpd_policy::error::Result;

use super::core::Engine;
use super::enforce::{Saving, Way};
use crate::state::{Pending, State};

/// Ending so many entries takes a few milliseconds, and then bans have their turn.
const SLICE: usize = 1024;

impl Engine {
    /// True if more are due.
    pub(super) fn expire_entries(&mut self) -> Poll<Result<bool>> {
        let mut next = State { revision: self.state.revision + 1, ..self.state.clone() };
        let (count, was_saved) = (next.layers.expire_entries(Time::now(), SLICE), self.is_saved);
        if count == 0 {
            return Poll::Ready(Ok(false));
        }
        ready!(self.enforce(next, self.policy.clone(), &Way::EntryByEntry, Saving::Later))?;
        if was_saved {
            self.store.note_expiry(&self.state.layers.sets, count);
        }
        self.catch_up_on_disk();
        self.has_garbage |= count < SLICE && self.store.is_worth_sweeping();
        self.publish();
        Poll::Ready(Ok(count == SLICE))
    }

    pub(super) fn expire_policy(&mut self) -> Poll<Result<()>> {
        let mut next = State { revision: self.state.revision + 1, ..self.state.clone() };
        if next.pending.as_ref().is_some_and(|pending| pending.time_left().is_zero()) {
            next.expire(Time::now());
            ready!(self.undo_pending(next))?;
            self.timed_out = true;
            warn!(revision = self.state.revision, "no confirmation came, so the change was undone");
        } else {
            next.layers.expire_rules(Time::now());
            if !next.layers.resolves_like(&self.state.layers) {
                let policy = Arc::new(next.layers.resolve()?);
                ready!(self.enforce(next, policy, &Way::Upkeep, Saving::Later))?;
            }
        }
        self.catch_up_on_disk();
        self.publish();
        Poll::Ready(Ok(()))
    }

    /// Keeps the stored deadline of a pending change true after a step of the wall clock.
    pub(super) fn follow_clock(&mut self) {
        if self.state.pending.as_mut().is_some_and(Pending::follow_clock) {
            self.is_saved = false;
            self.publish();
        }
    }
}
