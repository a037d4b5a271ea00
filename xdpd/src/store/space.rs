//! Keeps large lists from filling the disk, and frees their space when they are no longer used.
//!
//! SQLite needs write-ahead log space even to delete, so a disk filled by a list may stay full.

use std::collections::HashSet;
use std::sync::Arc;

use nix::sys::statvfs::statvfs;
use xdpd_policy::error::{Context, Kind, Result, bail, error};
use xdpd_policy::{Digest, Edit, Entries, Layers, List};

use super::database::LOG_BYTES;
use super::layers::{blobs, edits, generation};
use super::saved::{Store, generations};
use crate::state::State;

/// The space that a list must leave free, for bans and for its own removal.
const SPARE_BYTES: u64 = 256 << 10;
/// The size of an edit's row, without its reason and the names of its set and holder.
const ROW_BYTES: usize = 56;
/// A change of up to this many rows counts as a ban, and may use the last of the space.
const FEW_ROWS: usize = 256;

impl Store {
    /// Returns the lists of `layers` that are not stored yet. Fails if they would not fit.
    pub fn missing_lists(&self, layers: &Layers) -> Result<Vec<Arc<List>>> {
        // Staged pages pass through the write-ahead log, which is reused after `LOG_BYTES`.
        self.lists_that_fit(layers, LOG_BYTES)
    }

    /// Checks the space for lists that a save writes itself. A save is one transaction, so the
    /// lists must fit in the write-ahead log as well as in the database.
    pub fn check_room_for_lists(&self, layers: &Layers) -> Result<()> {
        self.lists_that_fit(layers, u64::MAX).map(drop)
    }

    fn lists_that_fit(&self, layers: &Layers, max_in_log: u64) -> Result<Vec<Arc<List>>> {
        let lists = generation::lists(layers).map(|(_, _, list)| list.clone());
        let missing: Vec<_> =
            lists.filter(|list| !self.blobs.whole.contains(&list.digest())).collect();
        let bytes: u64 = missing.iter().map(|list| list.packed_len() as u64).sum();
        if bytes > 0 {
            self.check_room(bytes + bytes / 64 + bytes.min(max_in_log))?;
        }
        Ok(missing)
    }

    /// Refuses a state if the disk has no room for its lists, or for many new single entries.
    pub(super) fn check_room_for(&self, state: &State) -> Result<()> {
        self.check_room_for_lists(&state.layers)?;
        let (mut rows, mut bytes) = (0, 0);
        for (old, new) in self.stored().into_iter().zip(generations(Some(state))) {
            for ((set, holder), holdings) in generation::holdings([old, new]) {
                let [old, new] = holdings.map(|entries| entries.unwrap_or(Entries::none()));
                for edit in new.edits_since(old).filter_map(|(_, edit)| edit) {
                    let reason = if let Edit::Added(hold) = edit { hold.reason() } else { None };
                    rows += 1;
                    bytes +=
                        ROW_BYTES + set.len() + holder.len() + reason.map_or(0, |text| text.len());
                }
            }
        }
        // The rows also pass through the write-ahead log all at once, so they need twice the space.
        if rows > FEW_ROWS { self.check_room(2 * bytes as u64) } else { Ok(()) }
    }

    /// Fails if the disk is so nearly full that even a ban may be refused.
    pub fn check_spare_room(&self) -> Result<()> {
        self.check_room(0).map_err(|cause| match cause.kind {
            Kind::Exhausted => error!(
                Exhausted,
                "the disk of {} is full, or nearly, so bans may be refused; free some space",
                self.path.display()
            ),
            _ => cause,
        })
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let path = self.path.display();
        let disk = statvfs(&self.path).context(format_args!("cannot look at {path}"))?;
        let (needed, free) = (bytes + SPARE_BYTES, disk.blocks_available() * disk.fragment_size());
        // A filesystem without a size, such as ramfs, shows no blocks at all.
        if disk.blocks() > 0 && free < needed {
            let [needed, free] = [needed, free].map(|bytes| bytes as f64 / f64::from(1 << 20));
            bail!(
                Exhausted,
                "cannot write {path}: the disk is full, with {free:.1} MiB free where the entries \
                 need {needed:.1} MiB; free some space"
            );
        }
        Ok(())
    }

    /// Writes part of a list without fsync. The later save that refers to it makes it durable.
    pub fn stage(&mut self, digest: Digest, part: u32, bytes: &[u8], is_last: bool) -> Result<()> {
        // Check again for each part, since someone else may be filling the disk too.
        self.check_room(bytes.len() as u64)?;
        self.without_fsync(|store| blobs::write_part(&store.db, digest, part, bytes))?;
        if is_last {
            self.blobs.whole.insert(digest);
        }
        Ok(())
    }

    /// Deletes a little of the data that no saved state uses. Returns false once none is left.
    pub fn collect_garbage(&mut self) -> Result<bool> {
        if self.sweep_a_little()? {
            return Ok(true);
        }
        let mut needed = HashSet::new();
        for layers in generations(self.saved.as_ref()).into_iter().flatten() {
            needed.extend((self.version == 1).then(|| blobs::digest(layers.file.text.as_bytes())));
            needed.extend(generation::lists(layers).map(|(_, _, list)| list.digest()));
        }
        // Take small steps, so that bans can run in between. On a nearly full disk delete all at
        // once, which writes the least: pages that are cut off the file never reach the log.
        let max = self.check_room(2 * LOG_BYTES).is_ok().then_some(4);
        self.without_fsync(|store| {
            let has_deleted = store.blobs.collect(&store.db, &needed, max)?;
            store.has_freed_pages |= has_deleted;
            if !has_deleted && (store.has_freed_pages || store.has_long_log()) {
                // Only a checkpoint makes the files smaller.
                store.db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?;
                store.has_freed_pages = false;
            }
            Ok(has_deleted)
        })
    }

    /// Returns whether enough rows have expired to justify a sweep, which reads all rows.
    pub fn is_worth_sweeping(&self) -> bool {
        let live =
            generation::holdings([None, self.stored()[0]]).into_values().filter_map(|pair| pair[1]);
        self.stale_rows > 0 && self.stale_rows * 8 >= live.map(Entries::singles_len).sum()
    }

    /// Does one step of the sweep of expired rows. Returns false if no sweep is under way.
    fn sweep_a_little(&mut self) -> Result<bool> {
        if self.sweep.is_none() && self.is_worth_sweeping() {
            (self.sweep, self.stale_rows) = (Some(Default::default()), 0);
        }
        let Some((from, saved)) = self.sweep.clone().zip(self.stored()[0].cloned()) else {
            return Ok(false);
        };
        self.has_freed_pages = true;
        self.sweep = self
            .without_fsync(|store| edits::sweep(&store.db, generation::CURRENT, &saved, &from))?;
        Ok(true)
    }

    /// A large transaction leaves the write-ahead log long, even if it failed.
    fn has_long_log(&self) -> bool {
        let log = std::fs::metadata(self.path.with_extension("db-wal"));
        log.is_ok_and(|log| log.len() > 2 * LOG_BYTES)
    }

    pub(super) fn without_fsync<T>(
        &mut self,
        write: impl FnOnce(&mut Self) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let written =
            self.db.execute_batch("PRAGMA synchronous = NORMAL").and_then(|()| write(self));
        let restored = self.db.execute_batch("PRAGMA synchronous = FULL");
        restored.and(written).map_err(|cause| self.failed(cause))
    }
}
