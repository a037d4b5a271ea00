//! Keeps the record of how each interface last ran, and gives a device that comes back what it had.

use tracing::{info, warn};
use xdpd_policy::Policy;
use xdpd_policy::error::{Context, Result};

use super::core::Engine;
use xdpd_host::ethtool;

impl Engine {
    pub(super) fn note_last_runs(&mut self) {
        let Self { policy, host, view, last_runs, .. } = self;
        // A forward's device may get a pass-through, which is a native program too.
        let devices = policy.devices();
        last_runs.all.retain(|name, _| devices.contains(name));
        for name in devices {
            if let Ok(device) = host.ethernet(name) {
                let fallback = view.attached.get(name).and_then(|link| link.fallback.as_ref());
                last_runs.note(name, host, device, fallback);
            }
        }
    }

    pub(super) fn save_last_runs(&mut self) -> Result<()> {
        if self.saved_last_runs != self.last_runs.all {
            self.store.save_last_runs(&self.last_runs.all)?;
            self.saved_last_runs = self.last_runs.all.clone();
        }
        Ok(())
    }

    /// The network's configuration would set these too late: with a native program the driver refuses
    /// that, or has refused the program.
    pub(super) fn preset_nics(&mut self, policy: &Policy) {
        for name in policy.devices() {
            let Some(device) = self.host.device(name) else { continue };
            let (channels, mtu) = self.last_runs.presets(name, device);
            if channels.is_none() && mtu.is_none() {
                continue;
            }
            let (own_name, index) = (device.name.clone(), device.index);
            let set = move || {
                channels
                    .iter()
                    .try_for_each(|&it| ethtool::set_channels(&own_name, it))
                    .context("channels")?;
                mtu.iter().try_for_each(|&it| xdpd_host::set_mtu(index, it)).context("MTU")
            };
            match self.prober.ask(set) {
                Ok(()) => info!("{name} has the channels and the MTU with which it last ran"),
                Err(cause) => warn!("{name} refuses the settings with which it last ran: {cause}"),
            }
            // Once is enough, and the kernel announces no change of channels.
            self.last_runs.all.remove(name);
            self.news.add(Some([index].into()));
        }
    }
}
