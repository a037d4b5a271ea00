//! Keeps the state in SQLite. A save writes only what differs, in one transaction.

mod blobs;
mod database;
mod generation;

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::{Connection, ErrorCode, params};

pub use database::{path_in, purge};

use crate::error::{Error, Result, error};
use crate::host::nic::{self, Setting};
use crate::policy::{Digest, Layers, List, Time};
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
    pub secret: [u64; 3],
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let (db, path) = (database::open(dir)?, path_in(dir));
        let mut store = Self { db, path, blobs: Blobs::default(), saved: None, secret: [0; 3] };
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
        let deadline = confirm_by.map(Time::from_millis);
        let pending = before.zip(deadline).map(|(before, deadline)| Pending { deadline, before });
        let rejected = rejected.as_deref().map(serde_json::from_str).transpose()?;
        self.saved =
            current.map(|layers| State { revision: revision as u64, layers, pending, rejected });
        Ok(())
    }

    /// Returns once the state is durable. After a failure the database holds what it held.
    pub fn save(&mut self, state: &State) -> Result<()> {
        let mut blobs = self.blobs.clone();
        self.write(&mut blobs, state).map_err(|cause| self.failed(cause))?;
        (self.blobs, self.saved) = (blobs, Some(state.clone()));
        Ok(())
    }

    fn write(&mut self, blobs: &mut Blobs, state: &State) -> StoreResult<()> {
        let db = self.db.transaction()?;
        let (old, new) = (generations(self.saved.as_ref()), generations(Some(state)));
        for (number, (old, new)) in [CURRENT, ROLLBACK].into_iter().zip(old.into_iter().zip(new)) {
            generation::write(&db, blobs, number, old, new)?;
        }
        let confirm_by = state.pending.as_ref().map(|pending| pending.deadline.millis());
        let rejected = state.rejected.as_ref().map(serde_json::to_string).transpose()?;
        db.prepare_cached("UPDATE daemon SET revision = ?, confirm_by = ?, rejected = ?")?
            .execute(params![state.revision as i64, confirm_by, rejected])?;
        Ok(db.commit()?)
    }

    /// The lists of `layers` that a save would have to write.
    pub fn missing_lists(&self, layers: &Layers) -> Vec<Arc<List>> {
        let lists = generation::lists(layers).concat().into_iter().map(|(_, list)| list.clone());
        lists.filter(|list| !self.blobs.whole.contains(&list.digest())).collect()
    }

    /// Writes part of a list ahead of the save that will name it, which also makes it durable.
    pub fn stage(&mut self, digest: Digest, part: u32, bytes: &[u8], is_last: bool) -> Result<()> {
        self.without_waiting_for_the_disk(|store| {
            blobs::write_part(&store.db, digest, part, bytes)
        })?;
        if is_last {
            self.blobs.whole.insert(digest);
        }
        Ok(())
    }

    /// Deletes a little of what no saved state names. False once nothing is left to delete.
    pub fn collect_garbage(&mut self) -> Result<bool> {
        let mut needed = HashSet::new();
        for layers in generations(self.saved.as_ref()).into_iter().flatten() {
            needed.insert(blobs::digest(layers.file.text.as_bytes()));
            needed.extend(generation::lists(layers).concat().iter().map(|(_, list)| list.digest()));
        }
        self.without_waiting_for_the_disk(|store| store.blobs.collect_some(&store.db, &needed))
    }

    fn without_waiting_for_the_disk<T>(
        &mut self,
        write: impl FnOnce(&mut Self) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let written =
            self.db.execute_batch("PRAGMA synchronous = NORMAL").and_then(|()| write(self));
        let restored = self.db.execute_batch("PRAGMA synchronous = FULL");
        restored.and(written).map_err(|cause| self.failed(cause.into()))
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
