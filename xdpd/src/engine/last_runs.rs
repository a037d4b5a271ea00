//! Keeps the record of how each interface last ran, and gives a device that comes back its channels.

use tracing::{info, warn};
use xdpd_policy::Policy;
use xdpd_policy::error::{Context, Result};

use super::core::Engine;
use crate::sys::ethtool;

impl Engine {
    pub(super) fn note_last_runs(&mut self) {
        let Self { policy, host, view, last_runs, .. } = self;
        last_runs.all.retain(|name, _| policy.interfaces.contains_key(name));
        for name in policy.interfaces.keys() {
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

    /// The network's configuration would set them too late: with a native program the driver refuses
    /// that, or has refused the program.
    pub(super) fn restore_channels(&mut self, policy: &Policy) {
        for name in policy.interfaces.keys() {
            let Some(device) = self.host.device(name) else { continue };
            let Some(channels) = self.last_runs.channels(name, device) else { continue };
            let own_name = device.name.clone();
            let set =
                move || ethtool::set_channels(&own_name, channels).context("the driver refused");
            match self.prober.ask(set) {
                Ok(()) => info!("{name} has the fewer channels again with which it last ran"),
                Err(cause) => {
                    warn!("{name} does not get the channels with which it last ran: {cause}")
                }
            }
            // Once is enough, and the kernel announces no change of channels.
            self.last_runs.all.remove(name);
            self.news.add(Some([device.index].into()));
        }
    }
}
