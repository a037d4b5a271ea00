//! Changes NIC settings, having first stored what they were, and puts them back.

use crate::error::{Error, Result};
use crate::host::{self, Host, Prober, nic};
use crate::store::Store;

pub struct Nics {
    epoch: String,
    originals: nic::Values,
    /// Those in the store.
    saved: nic::Values,
    /// Settings that could not be made, with the cause.
    pub problems: Vec<String>,
}

impl Nics {
    pub fn read(store: &Store) -> Result<Self> {
        let epoch = host::epoch()?;
        let originals = store.nic_originals(&epoch)?;
        Ok(Self { saved: originals.clone(), originals, epoch, problems: Vec::new() })
    }

    pub fn catch_up_on_disk(&mut self, store: &mut Store) -> Result<()> {
        if self.saved != self.originals {
            store.save_nic_originals(&self.epoch, &self.originals)?;
            self.saved = self.originals.clone();
        }
        Ok(())
    }

    /// Returns what failed. A NIC that does not allow a setting is only a problem to report.
    /// Unless it `needs_disk`, a setting is made even if its original cannot be stored yet.
    pub fn set(
        &mut self,
        wanted: &nic::Values,
        host: &Host,
        prober: &mut Prober,
        store: &mut Store,
        needs_disk: bool,
    ) -> Vec<Error> {
        self.problems.clear();
        let mut errors = Vec::new();
        for (&(index, setting), &value) in wanted {
            let Some(device) = host.by_index(index) else { continue };
            let mut change = || {
                let present = setting.read(prober, device)?;
                if present == value {
                    return Ok(true);
                }
                self.originals.entry((index, setting)).or_insert(present);
                match self.catch_up_on_disk(store) {
                    Err(cause) if needs_disk => Err(cause),
                    _ => setting.write(prober, device, value),
                }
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
        prober: &mut Prober,
        store: &mut Store,
    ) -> Result<()> {
        let mut outcome = Ok(());
        self.originals.retain(|&(index, setting), &mut original| {
            let Some(device) = host.by_index(index) else { return false };
            wanted.contains_key(&(index, setting))
                || !setting.read(prober, device).is_ok_and(|now| now == original)
                    && setting
                        .write(prober, device, original)
                        .map_err(|why| outcome = Err(why))
                        .is_err()
        });
        outcome.and(self.catch_up_on_disk(store))
    }
}
