//! The settings with which each interface last ran, for the next boot.

use std::collections::BTreeMap;

use xdpd_host::LastRun;
use xdpd_policy::DeviceName;
use xdpd_policy::error::Result;

use crate::store::database;
use crate::store::failure::{Failure, StoreResult};
use crate::store::saved::Store;

/// The table is created on first use, so a database of any version may lack it.
const TABLE: &str = "CREATE TABLE IF NOT EXISTS last_runs (interface TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT";

impl Store {
    pub fn last_runs(&self) -> Result<BTreeMap<DeviceName, LastRun>> {
        let read = || -> StoreResult<_> {
            if !self.db.table_exists(None, "last_runs")? {
                return Ok(BTreeMap::new());
            }
            let mut query = self.db.prepare("SELECT interface, document FROM last_runs")?;
            let rows = query.query_map([], |row| <(String, String)>::try_from(row))?;
            rows.map(|row| {
                let (name, document) = row?;
                Ok((name.parse().map_err(Failure::Content)?, serde_json::from_str(&document)?))
            })
            .collect()
        };
        read().map_err(|cause| database::damaged(&self.path, &cause))
    }

    pub fn save_last_runs(&mut self, runs: &BTreeMap<DeviceName, LastRun>) -> Result<()> {
        let mut write = || -> StoreResult<()> {
            let db = self.db.transaction()?;
            db.execute_batch(&format!("{TABLE}; DELETE FROM last_runs"))?;
            for (name, run) in runs {
                let row = [name.to_string(), serde_json::to_string(run)?];
                db.prepare_cached("INSERT INTO last_runs VALUES (?, ?)")?.execute(row)?;
            }
            Ok(db.commit()?)
        };
        write().map_err(|cause| self.failed(cause))
    }
}
