//! A backup is a copy of the state database, with the history's database in one more table.
//!
//! So a backup has the state database's format version, and any later release can open it.

use std::path::Path;

use rusqlite::{Connection, MAIN_DB};
use xdpd_policy::error::{Context, Result};

use super::saved::Store;

impl Store {
    /// Returns the database's bytes as one file, consistent as of the last save.
    pub fn image(&mut self) -> Result<Vec<u8>> {
        let image = self.db.serialize(MAIN_DB);
        Ok(image.context(format_args!("cannot read {}", self.path.display()))?.to_vec())
    }

    /// If this database is a restored backup, passes its history to `keep`, then drops that table.
    pub fn hand_over_history(&mut self, keep: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let sql = "SELECT image FROM history_backup";
        let Ok(image) = self.db.query_row(sql, [], |row| row.get::<_, Vec<u8>>(0)) else {
            return Ok(());
        };
        keep(&image)?;
        self.db.execute_batch("DROP TABLE history_backup").map_err(|cause| self.failed(cause))
    }
}

/// Turns the copy of a state database at `path` into a backup.
pub fn add_history(path: &Path, history_image: &[u8]) -> Result<()> {
    let write = || {
        let db = Connection::open(path)?;
        db.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF;
             DROP TABLE IF EXISTS history_backup;
             CREATE TABLE history_backup (image BLOB NOT NULL) STRICT",
        )?;
        db.execute("INSERT INTO history_backup VALUES (?)", [history_image])?;
        // Checkpoint explicitly: closing would not report a failure to merge the write-ahead log.
        db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
    };
    write().context(format_args!("cannot write {}", path.display()))
}
