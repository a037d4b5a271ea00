//! What is stored beside the policy. A rollback leaves these tables alone.
//!
//! All but `nic_settings` are created on first use, so a database of any version may lack them.

use std::collections::BTreeMap;

use rusqlite::{Connection, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xdpd_host::{LastRun, nic};
use xdpd_policy::DeviceName;
use xdpd_policy::error::Result;

use super::database::{self, StoreResult};
use super::saved::Store;

/// The guard's log: a JSON document for each attack.
const ATTACKS: &str =
    "CREATE TABLE IF NOT EXISTS attacks (id INTEGER PRIMARY KEY, document TEXT NOT NULL) STRICT";
/// The progress of each feed and of the fleet, as a JSON document under a name.
const BOOKMARKS: &str =
    "CREATE TABLE IF NOT EXISTS bookmarks (name TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT";
/// The settings with which each interface last ran, for the next boot.
const LAST_RUNS: &str = "CREATE TABLE IF NOT EXISTS last_runs (interface TEXT PRIMARY KEY, document TEXT NOT NULL) STRICT";

impl Store {
    /// Returns the stored attacks, oldest first.
    pub fn attacks<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.read_rows("SELECT document FROM attacks ORDER BY id", [], Some("attacks"), |row| {
            Ok(serde_json::from_str(&row.get::<_, String>(0)?)?)
        })
    }

    /// Adds or replaces attacks by their ids, and deletes the `evicted` ones.
    pub fn save_attacks(
        &mut self,
        attacks: impl Iterator<Item = (u64, impl Serialize)>,
        evicted: &[u64],
    ) -> Result<()> {
        self.in_transaction(|db| {
            db.execute_batch(ATTACKS)?;
            for (id, attack) in attacks {
                let row = params![id as i64, serde_json::to_string(&attack)?];
                db.prepare_cached("REPLACE INTO attacks VALUES (?, ?)")?.execute(row)?;
            }
            for &id in evicted {
                db.prepare_cached("DELETE FROM attacks WHERE id = ?")?.execute([id as i64])?;
            }
            Ok(())
        })
    }

    /// Returns `None` for an unreadable bookmark too, which only makes its source start afresh.
    pub fn bookmark<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let sql = "SELECT document FROM bookmarks WHERE name = ?";
        let document: String = self.db.query_row(sql, [name], |row| row.get(0)).ok()?;
        serde_json::from_str(&document).ok()
    }

    /// Saves without fsync. It survives a daemon crash, and a power loss once a later change syncs.
    pub fn save_bookmark(&mut self, name: &str, bookmark: &impl Serialize) -> Result<()> {
        let document = serde_json::to_string(bookmark).map_err(|cause| self.failed(cause))?;
        self.change_bookmarks("REPLACE INTO bookmarks VALUES (?, ?)", [name, &document])
    }

    pub fn forget_bookmark(&mut self, name: &str) -> Result<()> {
        self.change_bookmarks("DELETE FROM bookmarks WHERE name = ?", [name])
    }

    fn change_bookmarks(&mut self, sql: &str, params: impl Params) -> Result<()> {
        self.without_fsync(|store| {
            store.db.execute_batch(BOOKMARKS)?;
            store.db.execute(sql, params).map(drop)
        })
    }

    pub fn last_runs(&self) -> Result<BTreeMap<DeviceName, LastRun>> {
        self.read_rows("SELECT interface, document FROM last_runs", [], Some("last_runs"), |row| {
            let (name, document): (String, String) = row.try_into()?;
            Ok((name.parse()?, serde_json::from_str(&document)?))
        })
    }

    pub fn save_last_runs(&mut self, runs: &BTreeMap<DeviceName, LastRun>) -> Result<()> {
        self.in_transaction(|db| {
            db.execute_batch(&format!("{LAST_RUNS}; DELETE FROM last_runs"))?;
            for (name, run) in runs {
                let row = [name.to_string(), serde_json::to_string(run)?];
                db.prepare_cached("INSERT INTO last_runs VALUES (?, ?)")?.execute(row)?;
            }
            Ok(())
        })
    }

    /// Returns the values that NIC settings had before xdpd changed them.
    pub fn nic_originals(&self, epoch: &str) -> Result<nic::Values> {
        let sql = "SELECT device, setting, original FROM nic_settings WHERE epoch = ?";
        self.read_rows(sql, [epoch], None, |row| {
            let (device, setting, value): (u32, String, i64) = row.try_into()?;
            Ok(((device, setting.parse()?), value as u64))
        })
    }

    pub fn save_nic_originals(&mut self, epoch: &str, originals: &nic::Values) -> Result<()> {
        self.in_transaction(|db| {
            db.execute("DELETE FROM nic_settings", [])?;
            for (&(device, setting), &value) in originals {
                let row = params![epoch, device, setting.to_string(), value as i64];
                db.execute("INSERT INTO nic_settings VALUES (?, ?, ?, ?)", row)?;
            }
            Ok(())
        })
    }

    /// Collects a query's rows. There are none if the `optional_table` does not exist.
    fn read_rows<T, All: FromIterator<T> + Default>(
        &self,
        sql: &str,
        params: impl Params,
        optional_table: Option<&str>,
        parse: fn(&Row<'_>) -> StoreResult<T>,
    ) -> Result<All> {
        let read = || match optional_table {
            Some(table) if !self.db.table_exists(None, table)? => Ok(All::default()),
            _ => self.db.prepare(sql)?.query_and_then(params, parse)?.collect(),
        };
        read().map_err(|cause: database::Failure| database::damaged(&self.path, &cause))
    }

    fn in_transaction(&mut self, write: impl FnOnce(&Connection) -> StoreResult<()>) -> Result<()> {
        let transaction = self.db.unchecked_transaction().map_err(|cause| self.failed(cause))?;
        write(&transaction).map_err(|cause| self.failed(cause))?;
        transaction.commit().map_err(|cause| self.failed(cause))
    }
}
