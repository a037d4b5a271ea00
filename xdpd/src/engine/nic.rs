//! Changes NIC settings, having first stored what they were, and puts them back.
//!
//! Each takes a few calls of the driver. So with many interfaces the work is done in slices, and a
//! setting that has been seen to is not read again until its device changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use xdpd_policy::error::{Error, Result};

use crate::host::nic::{Setting, Values};
use crate::host::{self, Device, Host, Prober};
use crate::store::Store;

const SLICE: Duration = Duration::from_millis(3);

/// What came of asking for a value.
struct Attempt {
    value: u64,
    is_current: bool,
    /// Why it could not be had.
    problem: Option<String>,
    /// The failure, unless it is the same as the time before.
    new_error: Option<Error>,
}

pub struct Nics {
    epoch: String,
    originals: Values,
    /// Those in the store.
    saved: Values,
    attempts: BTreeMap<(u32, Setting), Attempt>,
    /// The host on which those were made.
    host: Arc<Host>,
}

impl Nics {
    pub fn read(store: &Store) -> Result<Self> {
        let epoch = host::epoch()?;
        let originals = store.nic_originals(&epoch)?;
        let (attempts, host) = Default::default();
        Ok(Self { saved: originals.clone(), originals, epoch, attempts, host })
    }

    /// Settings that could not be made, with the cause.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.attempts.values().filter_map(|attempt| attempt.problem.clone())
    }

    /// Has every setting read again, in case someone else has changed it.
    pub fn distrust(&mut self) {
        self.attempts.values_mut().for_each(|attempt| attempt.is_current = false);
    }

    pub fn catch_up_on_disk(&mut self, store: &mut Store) -> Result<()> {
        if self.saved != self.originals {
            store.save_nic_originals(&self.epoch, &self.originals)?;
            self.saved = self.originals.clone();
        }
        Ok(())
    }

    /// Gives the first failure that is new. A NIC that does not allow a setting is only a problem to
    /// report. Unless it `needs_disk`, a setting is made even if its original cannot be stored yet.
    pub fn set(
        &mut self,
        wanted: &Values,
        host: &Arc<Host>,
        prober: &mut Prober,
        store: &mut Store,
        needs_disk: bool,
    ) -> Poll<Option<Error>> {
        let (before, start) = (std::mem::replace(&mut self.host, host.clone()), Instant::now());
        if !Arc::ptr_eq(&before, host) {
            for (&(index, _), attempt) in &mut self.attempts {
                attempt.is_current &= before.by_index(index) == host.by_index(index);
            }
        }
        for (&key, &value) in wanted {
            let known = self.attempts.get(&key).filter(|attempt| attempt.value == value);
            let Some(device) =
                host.by_index(key.0).filter(|_| !known.is_some_and(|it| it.is_current))
            else {
                continue;
            };
            if start.elapsed() > SLICE {
                return Poll::Pending;
            }
            let (known, setting) = (known.and_then(|attempt| attempt.problem.clone()), key.1);
            let outcome = self.set_one(device, setting, value, prober, store, needs_disk);
            let problem = match &outcome {
                Ok(true) => None,
                Ok(false) => Some(format!(
                    "{} does not let {setting} be switched off, so it hides or loses VLAN tags",
                    device.name
                )),
                Err(cause) => Some(cause.message.clone()),
            };
            let new_error = outcome.err().filter(|_| problem != known);
            self.attempts.insert(key, Attempt { value, is_current: true, problem, new_error });
        }
        self.attempts.retain(|key, attempt| attempt.problem.is_none() || wanted.contains_key(key));
        let errors = self.attempts.values_mut().filter_map(|attempt| attempt.new_error.take());
        Poll::Ready(errors.reduce(|first, _| first))
    }

    fn set_one(
        &mut self,
        device: &Device,
        setting: Setting,
        value: u64,
        prober: &mut Prober,
        store: &mut Store,
        needs_disk: bool,
    ) -> Result<bool> {
        let present = setting.read(prober, device)?;
        if present == value {
            return Ok(true);
        }
        self.originals.entry((device.index, setting)).or_insert(present);
        match self.catch_up_on_disk(store) {
            Err(cause) if needs_disk => Err(cause),
            _ => setting.write(prober, device, value),
        }
    }

    /// Puts back every setting that is not in `wanted`, and forgets those of devices that are gone.
    pub fn restore_others(
        &mut self,
        wanted: &Values,
        host: &Host,
        prober: &mut Prober,
        store: &mut Store,
    ) -> Poll<Result<()>> {
        self.attempts.retain(|key, attempt| wanted.get(key) == Some(&attempt.value));
        let (start, mut outcome, mut is_cut_short) = (Instant::now(), Ok(()), false);
        self.originals.retain(|&(index, setting), &mut original| {
            let Some(device) = host.by_index(index) else { return false };
            if wanted.contains_key(&(index, setting)) {
                return true;
            }
            // After a failure it goes on to the end, or the next slice would start with that again.
            is_cut_short |= outcome.is_ok() && start.elapsed() > SLICE;
            is_cut_short
                || !setting.read(prober, device).is_ok_and(|now| now == original)
                    && setting
                        .write(prober, device, original)
                        .map_err(|why| outcome = Err(why))
                        .is_err()
        });
        if is_cut_short {
            Poll::Pending
        } else {
            Poll::Ready(outcome.and(self.catch_up_on_disk(store)))
        }
    }
}
