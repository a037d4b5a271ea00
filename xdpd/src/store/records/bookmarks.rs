//! How far each feed and the fleet have come: a JSON document under a name.

use rusqlite::{OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xdpd_policy::error::Result;

use crate::store::saved::Store;

/// It is made when it is first needed, so a database of any version may lack it.
const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS bookmarks (name TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT";

impl Store {
    /// One that cannot be read counts as absent, which only makes its source start afresh.
    pub fn bookmark<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let sql = "SELECT document FROM bookmarks WHERE name = ?";
        let document = self.db.query_row(sql, [name], |row| row.get::<_, String>(0)).optional();
        serde_json::from_str(&document.ok()??).ok()
    }

    /// It survives a crash at once, and a loss of power from the next change on.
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
