//! Changes NIC settings after storing their original values, and restores them later.
//!
//! Each setting takes a few driver calls. So the work is done in time slices, and a setting that
//! has been applied is not read again until its device changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use xdpd_host::nic::{Batch, Setting, Values, Wanted};
use xdpd_host::{Device, Host, Prober};
use xdpd_policy::error::{Error, Result};

use crate::store::Store;

const SLICE: Duration = Duration::from_millis(3);

/// The result of applying one batch of settings.
struct Attempt {
    is_current: bool,
    /// Why some of the settings could not be applied.
    problems: Vec<String>,
    /// The error, unless the previous attempt had the same one.
    new_error: Option<Error>,
}

pub struct Nics {
    epoch: String,
    originals: Values,
    /// The original values as the store has them.
    saved: Values,
    attempts: BTreeMap<Batch, Attempt>,
    /// The host as it was when `attempts` were made.
    host: Arc<Host>,
}

impl Nics {
    pub fn read(store: &Store) -> Result<Self> {
        let epoch = xdpd_host::epoch()?;
        let originals = store.nic_originals(&epoch)?;
        let (attempts, host) = Default::default();
        Ok(Self { saved: originals.clone(), originals, epoch, attempts, host })
    }

    /// Describes the settings that could not be applied.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.attempts.values().flat_map(|attempt| attempt.problems.clone())
    }

    /// Makes the next `set` read every setting again, in case someone else has changed it.
    pub fn mark_stale(&mut self) {
        self.attempts.values_mut().for_each(|attempt| attempt.is_current = false);
    }

    pub fn catch_up_on_disk(&mut self, store: &mut Store) -> Result<()> {
        if self.saved != self.originals {
            store.save_nic_originals(&self.epoch, &self.originals)?;
            self.saved = self.originals.clone();
        }
        Ok(())
    }

    /// Applies `wanted`, and returns the first new error. A setting that a NIC refuses is no error,
    /// but shows in `problems`. Unless `needs_disk`, a failure to save the originals is ignored.
    pub fn set(
        &mut self,
        wanted: &Wanted,
        host: &Arc<Host>,
        prober: &mut Prober,
        store: &mut Store,
        needs_disk: bool,
    ) -> Poll<Option<Error>> {
        let (before, start) = (std::mem::replace(&mut self.host, host.clone()), Instant::now());
        if !Arc::ptr_eq(&before, host) {
            for (batch, attempt) in &mut self.attempts {
                attempt.is_current &= before.by_index(batch.device) == host.by_index(batch.device);
            }
        }
        for (&key, &value) in wanted.at_risk.iter().filter(|(_, value)| **value != 0) {
            self.originals.entry(key).or_insert(value);
        }
        let batches = Batch::all_of(wanted.values.clone());
        for batch in &batches {
            let known = self.attempts.get(batch);
            let is_current = known.is_some_and(|attempt| attempt.is_current);
            let Some(device) = host.by_index(batch.device).filter(|_| !is_current) else {
                continue;
            };
            if start.elapsed() > SLICE {
                return Poll::Pending;
            }
            let known = known.map(|attempt| attempt.problems.clone());
            let outcome = self.set_one(device, batch, prober, store, needs_disk);
            let refusal = |setting: &Setting| {
                let (name, harm) = (&device.name, setting.harm());
                format!("{name} does not let {setting} be switched off, so {harm}")
            };
            let problems = match &outcome {
                Ok(refused) => refused.iter().map(refusal).collect(),
                Err(cause) => vec![cause.message.clone()],
            };
            let new_error = outcome.err().filter(|_| Some(&problems) != known.as_ref());
            self.attempts.insert(batch.clone(), Attempt { is_current: true, problems, new_error });
        }
        self.keep_attempts_at(&batches);
        let errors = self.attempts.values_mut().filter_map(|attempt| attempt.new_error.take());
        Poll::Ready(errors.reduce(|first, _| first))
    }

    /// Forgets the attempts for batches that are not in `batches`, which must be sorted.
    fn keep_attempts_at(&mut self, batches: &[Batch]) {
        self.attempts.retain(|batch, _| batches.binary_search(batch).is_ok());
    }

    fn set_one(
        &mut self,
        device: &Device,
        batch: &Batch,
        prober: &mut Prober,
        store: &mut Store,
        needs_disk: bool,
    ) -> Result<Vec<Setting>> {
        let differences = ask(prober, batch, device, Batch::differences)?;
        if differences.is_empty() {
            return Ok(Vec::new());
        }
        for (setting, present) in differences {
            self.originals.entry((device.index, setting)).or_insert(present);
        }
        match self.catch_up_on_disk(store) {
            Err(cause) if needs_disk => Err(cause),
            _ => ask(prober, batch, device, Batch::write),
        }
    }

    /// Restores every setting that is not in `wanted`. Forgets the settings of vanished devices.
    pub fn restore_others(
        &mut self,
        wanted: &Wanted,
        host: &Host,
        prober: &mut Prober,
        store: &mut Store,
    ) -> Poll<Result<()>> {
        self.keep_attempts_at(&Batch::all_of(wanted.values.clone()));
        wanted.spared.iter().for_each(|key| _ = self.originals.remove(key));
        self.originals.retain(|&(index, setting), _| {
            host.by_index(index).is_some_and(|device| setting.may_be_restored(host, device))
        });
        let (start, mut outcome) = (Instant::now(), Ok(()));
        let unwanted = self.originals.clone().into_iter().filter(|(key, _)| !wanted.concerns(key));
        for batch in Batch::all_of(unwanted) {
            let Some(device) = host.by_index(batch.device) else { continue };
            // After an error, finish without yielding, or every time slice would repeat the error.
            if outcome.is_ok() && start.elapsed() > SLICE {
                return Poll::Pending;
            }
            let restored =
                ask(prober, &batch, device, |batch, device| match batch.differences(device) {
                    Ok(differences) if differences.is_empty() => Ok(()),
                    _ => batch.write(device).map(drop),
                });
            match restored {
                Ok(()) => {
                    for &(setting, _) in &batch.values {
                        self.originals.remove(&(device.index, setting));
                    }
                }
                Err(cause) => outcome = Err(cause),
            }
        }
        Poll::Ready(outcome.and(self.catch_up_on_disk(store)))
    }
}

fn ask<T: Send + 'static>(
    prober: &mut Prober,
    batch: &Batch,
    device: &Device,
    work: fn(&Batch, &Device) -> Result<T>,
) -> Result<T> {
    let (batch, device) = (batch.clone(), device.clone());
    prober.ask(move || work(&batch, &device))
}
