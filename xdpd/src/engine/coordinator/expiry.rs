//! Removes the entries and rules that have expired, and rolls back an unconfirmed change.
//!
//! Expiry goes ahead on a full disk. That is safe, because the stored deadlines have the same
//! effect at the next start.

use std::sync::Arc;
use std::task::{Poll, ready};

use parking_lot::Mutex;
use tracing::warn;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{Set, Sets, Time};

use super::Engine;
use super::enforce::{Durability, Method};
use crate::state::{Pending, State};

/// The entries to expire in one step. That takes a few milliseconds, and then bans can run.
const SLICE: usize = 256;
/// Expiring this many entries one by one takes about as long as switching to a new table.
const MIN_MASS: usize = 8192;

pub struct MassExpiry {
    /// The sets in force, as they were when their edits were last replayed into `swept`.
    source: Sets,
    /// A copy of the sets without the expired entries, once it is ready, and how many expired.
    swept: Arc<Mutex<Option<(Sets, usize)>>>,
}

impl Engine {
    /// Expires up to `SLICE` entries. Returns true if more may be due.
    pub fn expire_entries(&mut self) -> Poll<Result<bool>> {
        let mut next = State { revision: self.state.revision + 1, ..self.state.clone() };
        let count = next.layers.expire_entries(Time::now(), SLICE);
        if count != 0 {
            ready!(self.enforce_expiry(next, count, &Method::EntryByEntry))?;
        }
        Poll::Ready(Ok(count == SLICE))
    }

    /// Returns whether a new table would be quicker than expiring the due entries one by one.
    pub fn is_mass_due(&self) -> bool {
        let (sets, now) = (&self.state.layers.sets, Time::now());
        let max = MIN_MASS + sets.values().map(Set::len).sum::<usize>() / 64;
        let holders = sets.values().flat_map(Set::holders);
        holders.flat_map(|(_, entries)| entries.due(now)).nth(max).is_some()
    }

    /// Expires entries in a copy of the sets on another thread, so bans need not wait, then swaps.
    pub fn expire_mass(&mut self, progress: &mut Option<MassExpiry>) -> Poll<Result<()>> {
        let Some(MassExpiry { source, swept }) = progress else {
            let (mut layers, swept) = (self.state.layers.clone(), Arc::<Mutex<_>>::default());
            *progress = Some(MassExpiry { source: layers.sets.clone(), swept: swept.clone() });
            self.dataplane.order_work(move || {
                let count = layers.expire_entries(Time::now(), usize::MAX);
                *swept.lock() = Some((layers.sets, count));
            });
            return Poll::Pending;
        };
        let mut swept = swept.lock();
        let (sets, count) = swept.as_mut().ok_or_else(|| error!(Failed, "cannot end entries"))?;
        let none = Set::default();
        for (name, set) in &self.state.layers.sets {
            sets.entry(name.clone()).or_default().replay(source.get(name).unwrap_or(&none), set);
        }
        source.clone_from(&self.state.layers.sets);
        let mut next = State { revision: self.state.revision + 1, ..self.state.clone() };
        next.layers.sets.clone_from(sets);
        self.enforce_expiry(next, *count, &Method::Renewal)
    }

    fn enforce_expiry(&mut self, next: State, count: usize, method: &Method) -> Poll<Result<()>> {
        let was_saved = self.storage.is_saved;
        ready!(self.enforce(next, self.policy.clone(), method, Durability::Later))?;
        if was_saved {
            self.storage.store.note_expiry(&self.state.layers.sets, count);
        }
        self.catch_up_on_disk();
        if count < SLICE && self.store().is_worth_sweeping() {
            self.storage.note_garbage();
        }
        self.publish();
        Poll::Ready(Ok(()))
    }

    pub fn expire_policy(&mut self) -> Poll<Result<()>> {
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
                ready!(self.enforce(next, policy, &Method::Upkeep, Durability::Later))?;
            }
        }
        self.catch_up_on_disk();
        self.publish();
        Poll::Ready(Ok(()))
    }

    /// Corrects the stored deadline of a pending change after the wall clock has jumped.
    pub fn follow_clock(&mut self) {
        if self.state.pending.as_mut().is_some_and(Pending::follow_clock) {
            self.storage.is_saved = false;
            self.publish();
        }
    }
}
