//! Remembers how each interface was configured when it last ran.
//!
//! At boot xdpd attaches before the network is configured. With a native program attached, some
//! drivers would refuse the MTU, channels or bond members that are set next, and the host would
//! stay offline. So when a device reappears, its last configuration decides its XDP mode.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xdpd_policy::DeviceName;

use super::obstacles::Obstacle;
use crate::devices::{Device, Host, Shape};
use crate::sys::ethtool::Channels;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastRun {
    /// The boot and network namespace in which `index` was valid. See [`crate::epoch`].
    pub epoch: String,
    pub index: u32,
    pub shape: Shape,
    #[serde(rename = "most_channels")]
    pub max_channels: Channels,
    pub was_native: bool,
    /// Why the device could not run in native mode.
    pub obstacle: Option<String>,
    /// Whether the obstacle was found only because the driver refused the program.
    pub is_hidden: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LastRuns {
    pub epoch: String,
    pub all: BTreeMap<DeviceName, LastRun>,
}

/// A reason for generic mode that cannot be seen in the device's current settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Fallback {
    /// The cause applies to a device with this MTU and these channels and members.
    shape: Shape,
    cause: String,
    is_hidden: bool,
    /// The device has just reappeared, and is expected to be configured to `shape` soon.
    is_awaited: bool,
}

impl Fallback {
    pub fn hidden(shape: Shape, cause: String) -> Self {
        Self { shape, cause, is_hidden: true, is_awaited: false }
    }

    pub fn obstacle(&self, host: &Host, device: &Device) -> Option<Obstacle> {
        let cause = match host.shape(device) == self.shape {
            true => self.is_hidden.then(|| self.cause.clone()),
            false => (self.is_awaited && !device.is_running)
                .then(|| format!("it is not configured yet, and as it last ran, {}", self.cause)),
        };
        cause.map(|cause| Obstacle::new(cause, None))
    }
}

impl Host {
    /// Lists the obstacles to native mode. Empty if, as far as xdpd can tell, it would work now.
    pub fn why_not_native(&self, device: &Device, fallback: Option<&Fallback>) -> Vec<Obstacle> {
        let mut all = self.obstacles(device);
        let fallback = fallback.filter(|_| all.is_empty());
        all.extend(fallback.and_then(|reason| reason.obstacle(self, device)));
        all
    }
}

impl LastRuns {
    /// Returns the record if it is from an earlier boot, or from before the device was re-created.
    fn before(&self, name: &DeviceName, device: &Device) -> Option<&LastRun> {
        self.all.get(name).filter(|last| (&last.epoch, last.index) != (&self.epoch, device.index))
    }

    /// Returns a reason to use generic mode for a device that has reappeared unconfigured, if its
    /// last configuration would not work with a native program.
    pub fn awaited(&self, name: &DeviceName, host: &Host, device: &Device) -> Option<Fallback> {
        let last = self.before(name, device).filter(|last| last.shape != host.shape(device))?;
        // Check the last MTU too: a reboot may have reset a private flag that native mode needed.
        let foreseen = || {
            let obstacles = host.obstacles(&Device { mtu: last.shape.mtu, ..device.clone() });
            let is_new = |obstacle: &Obstacle| !host.obstacles(device).contains(obstacle);
            let cause = obstacles.into_iter().find(is_new)?.cause;
            Some(Fallback { shape: last.shape, cause, is_hidden: false, is_awaited: true })
        };
        last.fallback(true).or_else(foreseen)
    }

    /// Returns the reason that an earlier daemon recorded for a link that is in generic mode.
    pub fn inherited(&self, name: &DeviceName, device: &Device) -> Option<Fallback> {
        let is_awaited = self.before(name, device).is_some();
        self.all.get(name)?.fallback(is_awaited)
    }

    /// Returns the channel counts and the MTU to restore on a reappeared device before attaching.
    /// With a native program, its driver would refuse to reduce the channels or to raise the MTU.
    pub fn presets(&self, name: &DeviceName, device: &Device) -> (Option<Channels>, Option<u32>) {
        let last =
            self.before(name, device).filter(|last| last.was_native && device.program.is_none());
        let Some((last, driver)) = last.zip(device.known_driver()) else { return (None, None) };
        let (Shape { mtu, channels, .. }, setup) = (last.shape, &device.setup);
        let queues = |counts: Channels| counts.rx + counts.tx + 2 * counts.combined;
        // A different maximum means that the machine was resized, so the old count does not apply.
        let had_fewer =
            last.max_channels == setup.max_channels && queues(channels) < queues(setup.channels);
        (
            (driver.restricts_channels && had_fewer).then_some(channels),
            (driver.restricts_mtu && mtu > device.mtu).then_some(mtu),
        )
    }

    /// Records the device. If it is down it may be unconfigured, so an existing record is kept.
    pub fn note(
        &mut self,
        name: &DeviceName,
        host: &Host,
        device: &Device,
        fallback: Option<&Fallback>,
    ) {
        if device.is_running || !self.all.contains_key(name) {
            let obstacles = host.why_not_native(device, fallback);
            let run = LastRun {
                epoch: self.epoch.clone(),
                index: device.index,
                shape: host.shape(device),
                max_channels: device.setup.max_channels,
                was_native: device.is_native(),
                obstacle: obstacles.first().map(|first| first.cause.clone()),
                is_hidden: !obstacles.is_empty() && host.obstacles(device).is_empty(),
            };
            self.all.insert(name.clone(), run);
        }
    }
}

impl LastRun {
    fn fallback(&self, is_awaited: bool) -> Option<Fallback> {
        let cause = self.obstacle.clone()?;
        Some(Fallback { shape: self.shape, cause, is_hidden: self.is_hidden, is_awaited })
    }
}
