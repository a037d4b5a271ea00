//! Records the settings with which each interface last ran, and restores them when it comes back.

use std::collections::BTreeMap;

use tracing::{info, warn};
use xdpd_dataplane::View;
use xdpd_host::{Host, LastRun, LastRuns, ethtool};
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Policy};

use super::host::HostTracker;
use crate::store::Store;

pub struct LastRunLog {
    pub runs: LastRuns,
    saved: BTreeMap<DeviceName, LastRun>,
}

impl LastRunLog {
    pub fn read(store: &Store) -> Result<Self> {
        let runs = LastRuns { epoch: xdpd_host::epoch()?, all: store.last_runs()? };
        Ok(Self { saved: runs.all.clone(), runs })
    }

    pub fn record(&mut self, policy: &Policy, host: &Host, view: &View) {
        // This includes `forward:` devices, which may get a native pass-through program.
        let devices = policy.devices();
        self.runs.all.retain(|name, _| devices.contains(name));
        for name in devices {
            if let Ok(device) = host.ethernet(name) {
                let fallback = view.attached.get(name).and_then(|link| link.fallback.as_ref());
                self.runs.note(name, host, device, fallback);
            }
        }
    }

    pub fn catch_up_on_disk(&mut self, store: &mut Store) -> Result<()> {
        if self.saved != self.runs.all {
            store.save_last_runs(&self.runs.all)?;
            self.saved = self.runs.all.clone();
        }
        Ok(())
    }

    /// Gives each device the channels and the MTU of its last run, before a program is attached.
    /// The host's network configuration would set them too late: the driver would refuse the change
    /// because of the native program, or would already have refused the program.
    pub fn preset_nics(&mut self, policy: &Policy, tracker: &mut HostTracker) {
        for name in policy.devices() {
            let (host, prober) = tracker.with_prober();
            let Some(device) = host.device(name) else { continue };
            let (channels, mtu) = self.runs.presets(name, device);
            if channels.is_none() && mtu.is_none() {
                continue;
            }
            let (own_name, index) = (device.name.clone(), device.index);
            let set = move || {
                let set_channels = |channels| ethtool::set_channels(&own_name, channels);
                channels.map_or(Ok(()), set_channels).context("channels")?;
                mtu.map_or(Ok(()), |mtu| xdpd_host::set_mtu(index, mtu)).context("MTU")
            };
            match prober.ask(set) {
                Ok(()) => info!("{name} has the channels and the MTU with which it last ran"),
                Err(cause) => warn!("{name} refuses the settings with which it last ran: {cause}"),
            }
            // Forget the last run, so that this is tried only once.
            self.runs.all.remove(name);
            // Reread the device, since the kernel does not announce a change of channels.
            tracker.mark_stale(Some([index].into()));
        }
    }
}
