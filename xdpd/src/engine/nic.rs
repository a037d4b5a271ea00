//! Changes NIC settings, having first stored what they were, and puts them back.

use crate::error::{Error, Result};
use crate::host::{self, Host, Netlink, nic};
use crate::store::Store;

pub struct Nics {
    epoch: String,
    originals: nic::Values,
    /// Settings that could not be made, with the cause.
    pub problems: Vec<String>,
}

impl Nics {
    pub fn read(store: &Store) -> Result<Self> {
        let epoch = host::epoch()?;
        Ok(Self { originals: store.nic_originals(&epoch)?, epoch, problems: Vec::new() })
    }

    /// Returns what failed. A NIC that does not allow a setting is only a problem to report.
    pub fn set(
        &mut self,
        wanted: &nic::Values,
        host: &Host,
        netlink: &Netlink,
        store: &mut Store,
    ) -> Vec<Error> {
        self.problems.clear();
        let mut errors = Vec::new();
        for (&(index, setting), &value) in wanted {
            let Some(device) = host.by_index(index) else { continue };
            let mut change = || {
                let present = setting.read(device)?;
                if present == value {
                    return Ok(true);
                }
                if !self.originals.contains_key(&(index, setting)) {
                    let mut originals = self.originals.clone();
                    originals.insert((index, setting), present);
                    store.save_nic_originals(&self.epoch, &originals)?;
                    self.originals = originals;
                }
                setting.write(netlink, device, value)
            };
            let outcome: Result<bool> = change();
            self.problems.extend(match outcome {
                Ok(true) => None,
                Ok(false) => Some(format!(
                    "{} does not let {setting} be switched off, so it hides or loses VLAN tags",
                    device.name
                )),
                Err(cause) => Some(errors.push_mut(cause).message.clone()),
            });
        }
        errors
    }

    /// Puts back every setting that is not in `wanted`, and forgets those of devices that are gone.
    pub fn restore_others(
        &mut self,
        wanted: &nic::Values,
        host: &Host,
        netlink: &Netlink,
        store: &mut Store,
    ) -> Result<()> {
        let (before, mut outcome) = (self.originals.len(), Ok(()));
        self.originals.retain(|&(index, setting), &mut original| {
            let Some(device) = host.by_index(index) else { return false };
            wanted.contains_key(&(index, setting))
                || !setting.read(device).is_ok_and(|now| now == original)
                    && setting
                        .write(netlink, device, original)
                        .map_err(|why| outcome = Err(why))
                        .is_err()
        });
        if self.originals.len() != before {
            store.save_nic_originals(&self.epoch, &self.originals)?;
        }
        outcome
    }
}
