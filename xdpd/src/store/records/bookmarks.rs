//! The progress of each feed and of the fleet, as a JSON document under a name.

use rusqlite::{OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xdpd_policy::error::Result;

use crate::store::saved::Store;

/// The table is created on first use, so a database of any version may lack it.
const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS bookmarks (name TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT";

impl Store {
    /// Returns `None` for an unreadable bookmark too, which only makes its source start afresh.
    pub fn bookmark<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let sql = "SELECT document FROM bookmarks WHERE name = ?";
        let document = self.db.query_row(sql, [name], |row| row.get::<_, String>(0)).optional();
        serde_json::from_str(&document.ok()??).ok()
    }

    /// Saves without fsync: this survives a crash at once, and a power loss after the next change.
    pub fn save_bookmark(&mut self, name: &str, bookmark: &impl Serialize) -> Result<()> {
        let document =
            serde_json::to_string(bookmark).map_err(|cause| self.failed(cause.into()))?;
        self.without_fsync(|store| {
            store.db.execute_batch(TABLE)?;
            let sql = "REPLACE INTO bookmarks VALUES (?, ?)";
            store.db.execute(sql, params![name, document]).map(drop)
        })
    }

    pub fn forget_bookmark(&mut self, name: &str) -> Result<()> {
        self.without_fsync(|store| {
            store.db.execute_batch(TABLE)?;
            store.db.execute("DELETE FROM bookmarks WHERE name = ?", [name]).map(drop)
        })
    }
}
