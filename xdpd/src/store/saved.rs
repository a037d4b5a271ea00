//! Opens the store, and saves a state in it.

use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Transaction, params};
use xdpd_policy::error::{Error, Result, error};
use xdpd_policy::{Layers, Sets, Time};

use super::database::{self, Failure, StoreResult, VERSION, path_in};
use super::layers::blobs::Blobs;
use super::layers::edits::Position;
use super::layers::generation::{self, CURRENT, ROLLBACK};
use super::layers::{migrations, version_1};
use crate::state::{Pending, State};

pub struct Store {
    pub(super) db: Connection,
    pub(super) path: PathBuf,
    pub(super) blobs: Blobs,
    /// What the database holds. `None` until the first save.
    pub(super) saved: Option<State>,
    /// The format version of the database. The first save upgrades it to the latest.
    pub(super) version: i32,
    pub(super) has_freed_pages: bool,
    /// Roughly how many rows belong to expired entries, and how far their sweep has come.
    pub(super) stale_rows: usize,
    pub(super) sweep: Option<Position>,
    pub secret: [u64; 3],
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let ((db, version), path) = (database::open(dir)?, path_in(dir));
        let mut store = Self {
            db,
            path,
            blobs: Blobs::default(),
            saved: None,
            version,
            has_freed_pages: false,
            stale_rows: 0,
            sweep: None,
            secret: [0; 3],
        };
        store.read().map_err(|cause| database::damaged(&store.path, &cause))?;
        database::accept(&store.db).map_err(|cause| store.failed(cause))?;
        Ok(store)
    }

    /// What the database holds, in this release's format.
    pub fn saved(&self) -> Option<State> {
        let mut state = self.saved.clone()?;
        migrations::migrate(&mut state, self.version);
        Some(state)
    }

    /// Returns whether the database holds this revision, in this release's format.
    pub fn is_at(&self, revision: u64) -> bool {
        self.version == VERSION
            && self.saved.as_ref().is_some_and(|state| state.revision == revision)
    }

    /// Returns the stored generations that a save can build on. Version 1 is rewritten in full.
    pub(super) fn stored(&self) -> [Option<&Layers>; 2] {
        generations(self.saved.as_ref().filter(|_| self.version > 1))
    }

    /// Notes that `count` saved entries have expired, leaving `sets`. Their rows hold the expiry
    /// time, so they are harmless until a sweep deletes them.
    pub fn note_expiry(&mut self, sets: &Sets, count: usize) {
        if let Some(saved) = &mut self.saved {
            saved.layers.sets = sets.clone();
            self.stale_rows += count;
        }
    }

    fn read(&mut self) -> StoreResult<()> {
        let sql = "SELECT secret, revision, confirm_by, rejected FROM daemon";
        let (secret, revision, confirm_by, rejected): ([u8; 24], i64, Option<i64>, Option<String>) =
            self.db.query_row(sql, [], |row| row.try_into())?;
        self.secret = bytemuck::pod_read_unaligned(&secret);
        let read = if self.version == 1 { version_1::read } else { generation::read };
        let current = read(&self.db, &mut self.blobs, CURRENT)?;
        let before = read(&self.db, &mut self.blobs, ROLLBACK)?;
        self.blobs.lists.clear();
        let (deadline, seconds) = (confirm_by.map(Time::from_millis), self.read_wait(confirm_by)?);
        let resume = |(before, deadline)| Pending::resume(deadline, seconds, before);
        let pending = before.zip(deadline).map(resume);
        let rejected = rejected.as_deref().map(serde_json::from_str).transpose()?;
        self.saved =
            current.map(|layers| State { revision: revision as u64, layers, pending, rejected });
        Ok(())
    }

    fn read_wait(&self, confirm_by: Option<i64>) -> rusqlite::Result<Option<u32>> {
        if !self.db.table_exists(None, "confirm_wait")? {
            return Ok(None);
        }
        let sql = "SELECT seconds FROM confirm_wait WHERE confirm_by = ?";
        self.db.query_row(sql, [confirm_by], |row| row.get(0)).optional()
    }

    /// Returns once the state is durable. After a failure the database is unchanged.
    pub fn save(&mut self, state: &State) -> Result<()> {
        self.save_after(state, || Ok(()))
    }

    /// Writes the state, runs `work`, and commits only if that succeeds. So a full disk nearly
    /// always shows before `work` runs, and undoing the write needs no disk space.
    pub fn save_after(&mut self, state: &State, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check_room_for(state)?;
        let mut blobs = self.blobs.clone();
        let transaction = self.write(&mut blobs, state).map_err(|cause| self.failed(cause))?;
        work()?;
        transaction.commit().map_err(|cause| self.failed(cause))?;
        (self.blobs, self.saved, self.version) = (blobs, Some(state.clone()), VERSION);
        Ok(())
    }

    fn write(&self, blobs: &mut Blobs, state: &State) -> StoreResult<Transaction<'_>> {
        let db = self.db.unchecked_transaction()?;
        if self.version == 1 {
            version_1::migrate(&db)?;
        }
        if self.version < VERSION {
            db.pragma_update(None, "user_version", VERSION)?;
        }
        let (old, new) = (self.stored(), generations(Some(state)));
        for (number, (old, new)) in [CURRENT, ROLLBACK].into_iter().zip(old.into_iter().zip(new)) {
            generation::write(&db, blobs, number, old, new)?;
        }
        let confirm_by = state.pending.as_ref().map(|pending| pending.deadline.millis());
        if let Some(seconds) = state.pending.as_ref().and_then(|pending| pending.seconds) {
            let sql = "REPLACE INTO confirm_wait (rowid, confirm_by, seconds) VALUES (1, ?, ?)";
            db.execute(sql, params![confirm_by, seconds])?;
        }
        let rejected = state.rejected.as_ref().map(serde_json::to_string).transpose()?;
        db.prepare_cached("UPDATE daemon SET revision = ?, confirm_by = ?, rejected = ?")?
            .execute(params![state.revision as i64, confirm_by, rejected])?;
        db.cache_flush()?;
        Ok(db)
    }

    pub(super) fn failed(&self, cause: impl Into<Failure>) -> Error {
        let (path, cause) = (self.path.display(), cause.into());
        match cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
            Some(ErrorCode::DiskFull) => {
                error!(Exhausted, "cannot write {path}: the disk is full; free some space")
            }
            _ => error!(Failed, "cannot write {path}: {cause}"),
        }
    }
}

pub(super) fn generations(state: Option<&State>) -> [Option<&Layers>; 2] {
    let before = state.and_then(|state| state.pending.as_ref()).map(|pending| &pending.before);
    [state.map(|state| &state.layers), before]
}
