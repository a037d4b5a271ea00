//! The values that NIC settings had before xdpd changed them.

use rusqlite::params;
use xdpd_host::nic::{self, Setting};
use xdpd_policy::error::Result;

use crate::store::database;
use crate::store::failure::{Failure, StoreResult};
use crate::store::saved::Store;

impl Store {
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
}
