//! Reads, stores and builds a large list on the caller's thread.
//!
//! The engine only replays the edits made meanwhile and swaps the table, so no ban waits for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use xdpd_policy::error::Result;
use xdpd_policy::{Layers, Set};

use super::handle::{Handle, stopping};
use crate::engine::changes::{Change, Draft, Receipt, Request};

/// While this exists, the engine remembers removed entries without a limit on their number.
pub struct RunningLoad {
    pub since: Instant,
    _counted: Arc<()>,
}

impl Handle {
    /// `age` is how long the client had been reading its list before it called.
    pub fn begin_load(&self, age: Duration) -> RunningLoad {
        let (_counted, now) = (self.shared.loads.clone(), Instant::now());
        RunningLoad { since: now.checked_sub(age).unwrap_or(now), _counted }
    }

    /// Carries out a request, after `complete` has added the parts that are slow to read. Blocks.
    pub fn transact_in_bulk(
        &self,
        mut request: Request,
        complete: impl FnOnce(&mut Request, &Layers) -> Result<()>,
    ) -> Result<Receipt> {
        let _one_at_a_time = self.shared.bulk.lock();
        complete(&mut request, &self.snapshot().state.layers)?;
        let snapshot = self.snapshot();
        let mut draft = Draft::new(&snapshot.state.layers, &snapshot.host, &snapshot.recent_edits);
        // Ignore an error here: the engine's own attempt will hit it too, and log it.
        let is_sound = request.changes.iter().all(|change| draft.apply(change).is_ok())
            && draft.layers.check_capacities(&snapshot.policy).is_ok();
        if is_sound && !request.dry_run && !draft.layers.has_same_entries(&snapshot.state.layers) {
            // Stage nothing for a removal, which must work on a full disk. It is saved later.
            if !request.changes.iter().all(Change::only_removes) {
                self.stage_lists(&draft.layers)?;
            }
            request.prebuilt = Some(Box::new(xdpd_dataplane::build_sets(&draft.layers.sets)?));
        }
        let (added, removed) = count_added_and_removed(&snapshot.state.layers, &draft.layers);
        drop(draft);
        self.transact_blocking(request).map(|receipt| Receipt { added, removed, ..receipt })
    }

    fn stage_lists(&self, layers: &Layers) -> Result<()> {
        let layers = layers.clone();
        for list in self.call_blocking(move |engine| engine.store().missing_lists(&layers))? {
            let digest = list.digest();
            for (position, (part, bytes)) in (0..).zip(list.packed()).with_position() {
                use itertools::Position::{Last, Only};
                self.call_blocking(move |engine| {
                    engine.storage.note_garbage();
                    engine.store().stage(digest, part, &bytes, matches!(position, Last | Only))
                })?;
            }
        }
        Ok(())
    }

    pub async fn transact(&self, request: Request) -> Result<Receipt> {
        // These requests need a new table of sets if they change an entry. Build it off the engine.
        let may_rebuild = request.changes.len() > 1
            || matches!(
                request.changes[..],
                [Change::DestroySet(_) | Change::Reset { .. } | Change::LoadSet { .. }]
            );
        if !may_rebuild {
            return self.submit(request).await.map_err(stopping)?;
        }
        let this = self.clone();
        let done =
            tokio::task::spawn_blocking(move || this.transact_in_bulk(request, |_, _| Ok(())));
        done.await.map_err(stopping)?
    }
}

fn count_added_and_removed(before: &Layers, after: &Layers) -> (u64, u64) {
    let (none, mut counts) = (Set::default(), (0, 0));
    for name in before.sets.keys().merge(after.sets.keys()).dedup() {
        let [old, new] = [before, after].map(|layers| layers.sets.get(name).unwrap_or(&none));
        for (_, then, now) in old.paired_with(new).flat_map(|(_, old, new)| new.changes_since(old))
        {
            counts.0 += u64::from(then.is_none());
            counts.1 += u64::from(now.is_none());
        }
    }
    counts
}
