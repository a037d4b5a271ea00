//! Keeps the state in SQLite. A save writes only what differs, in one transaction.

mod blobs;
mod database;
mod generation;
mod space;

#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Transaction, params};

pub use database::{path_in, purge};

use crate::error::{Error, Result, error};
use crate::host::nic::{self, Setting};
use crate::policy::{Layers, Time};
use crate::state::{Pending, State};
use blobs::Blobs;

const CURRENT: u32 = 0;
const ROLLBACK: u32 = 1;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{0}")]
    Content(String),
}

type StoreResult<T> = std::result::Result<T, Failure>;

pub struct Store {
    db: Connection,
    path: PathBuf,
    blobs: Blobs,
    /// What the database holds. `None` until the first save.
    saved: Option<State>,
    has_freed_pages: bool,
    pub secret: [u64; 3],
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let (db, path) = (database::open(dir)?, path_in(dir));
        let mut store = Self {
            db,
            path,
            blobs: Blobs::default(),
            saved: None,
            has_freed_pages: false,
            secret: [0; 3],
        };
        store.read().map_err(|cause| database::damaged(&store.path, &cause))?;
        database::accept(&store.db).map_err(|cause| store.failed(cause.into()))?;
        Ok(store)
    }

    pub fn saved(&self) -> Option<&State> {
        self.saved.as_ref()
    }

    fn read(&mut self) -> StoreResult<()> {
        let sql = "SELECT secret, revision, confirm_by, rejected FROM daemon";
        let (secret, revision, confirm_by, rejected): ([u8; 24], i64, Option<i64>, Option<String>) =
            self.db.query_row(sql, [], |row| row.try_into())?;
        self.secret = bytemuck::pod_read_unaligned(&secret);
        let current = generation::read(&self.db, &mut self.blobs, CURRENT)?;
        let before = generation::read(&self.db, &mut self.blobs, ROLLBACK)?;
        self.blobs.lists.clear();
        let (deadline, seconds) = (confirm_by.map(Time::from_millis), self.read_wait(confirm_by)?);
        let pending = before
            .zip(deadline)
            .map(|(before, deadline)| Pending::resume(deadline, seconds, before));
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

    /// Returns once the state is durable. After a failure the database holds what it held.
    pub fn save(&mut self, state: &State) -> Result<()> {
        self.save_after(state, || Ok(()))
    }

    /// Writes the state, does `work`, and commits only if that succeeds. So a disk that is full
    /// nearly always shows before the work, and undoing the write takes no disk at all.
    pub fn save_after(&mut self, state: &State, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check_room_for(state)?;
        let mut blobs = self.blobs.clone();
        let transaction = self.write(&mut blobs, state).map_err(|cause| self.failed(cause))?;
        work()?;
        transaction.commit().map_err(|cause| self.failed(cause.into()))?;
        (self.blobs, self.saved) = (blobs, Some(state.clone()));
        Ok(())
    }

    fn write(&self, blobs: &mut Blobs, state: &State) -> StoreResult<Transaction<'_>> {
        let db = self.db.unchecked_transaction()?;
        let (old, new) = (generations(self.saved.as_ref()), generations(Some(state)));
        for (number, (old, new)) in [CURRENT, ROLLBACK].into_iter().zip(old.into_iter().zip(new)) {
            generation::write(&db, blobs, number, old, new)?;
        }
        let confirm_by = state.pending.as_ref().map(|pending| pending.deadline.millis());
        if let Some(seconds) = state.pending.as_ref().and_then(|pending| pending.seconds) {
            db.execute_batch(include_str!("confirm_wait.sql"))?;
            let sql = "REPLACE INTO confirm_wait (rowid, confirm_by, seconds) VALUES (1, ?, ?)";
            db.execute(sql, params![confirm_by, seconds])?;
        }
        let rejected = state.rejected.as_ref().map(serde_json::to_string).transpose()?;
        db.prepare_cached("UPDATE daemon SET revision = ?, confirm_by = ?, rejected = ?")?
            .execute(params![state.revision as i64, confirm_by, rejected])?;
        db.cache_flush()?;
        Ok(db)
    }

    /// What the NIC settings were before xdpd changed them.
    pub fn nic_originals(&self, epoch: &str) -> Result<nic::Values> {
        let read = || {
            let sql = "SELECT device, setting, original FROM nic_settings WHERE epoch = ?";
            let mut query = self.db.prepare(sql)?;
            let rows = query.query_map([epoch], |row| <(u32, String, i64)>::try_from(row))?;
            rows.map(|row| {
                let (device, setting, value) = row?;
                Ok(((device, setting.parse::<Setting>().map_err(Failure::Content)?), value as u64))
            })
            .collect::<StoreResult<_>>()
        };
        read().map_err(|cause| database::damaged(&self.path, &cause))
    }

    pub fn save_nic_originals(&mut self, epoch: &str, originals: &nic::Values) -> Result<()> {
        let mut write = || {
            let db = self.db.transaction()?;
            db.execute("DELETE FROM nic_settings", [])?;
            for (&(device, setting), &value) in originals {
                let row = params![epoch, device, setting.to_string(), value as i64];
                db.execute("INSERT INTO nic_settings VALUES (?, ?, ?, ?)", row)?;
            }
            db.commit()
        };
        write().map_err(|cause| self.failed(cause.into()))
    }

    fn failed(&self, cause: Failure) -> Error {
        let path = self.path.display();
        match &cause {
            Failure::Sqlite(cause) if cause.sqlite_error_code() == Some(ErrorCode::DiskFull) => {
                error!(Exhausted, "cannot write {path}: the disk is full; free some space")
            }
            _ => error!(Failed, "cannot write {path}: {cause}"),
        }
    }
}

fn generations(state: Option<&State>) -> [Option<&Layers>; 2] {
    let before = state.and_then(|state| state.pending.as_ref()).map(|pending| &pending.before);
    [state.map(|state| &state.layers), before]
}
