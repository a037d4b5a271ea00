//! The guard's log: a JSON document for each attack.

use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xdpd_policy::error::Result;

use crate::store::database;
use crate::store::failure::StoreResult;
use crate::store::saved::Store;

/// The table is created on first use, so a database of any version may lack it.
const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS attacks (id INTEGER PRIMARY KEY, document TEXT NOT NULL) STRICT";

impl Store {
    /// Returns the stored attacks, oldest first.
    pub fn attacks<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let read = || -> StoreResult<_> {
            if !self.db.table_exists(None, "attacks")? {
                return Ok(Vec::new());
            }
            let mut query = self.db.prepare("SELECT document FROM attacks ORDER BY id")?;
            let rows = query.query_map([], |row| row.get::<_, String>(0))?;
            rows.map(|document| Ok(serde_json::from_str(&document?)?)).collect()
        };
        read().map_err(|cause| database::damaged(&self.path, &cause))
    }

    /// Adds or replaces an attack, and deletes those whose id is below `oldest`.
    pub fn save_attack(&mut self, id: u64, attack: &impl Serialize, oldest: u64) -> Result<()> {
        let mut write = || -> StoreResult<()> {
            let (db, document) = (self.db.transaction()?, serde_json::to_string(attack)?);
            db.execute_batch(TABLE)?;
            db.execute("DELETE FROM attacks WHERE id < ?", [oldest as i64])?;
            db.execute("REPLACE INTO attacks VALUES (?, ?)", params![id as i64, document])?;
            Ok(db.commit()?)
        };
        write().map_err(|cause| self.failed(cause))
    }
}
