//! How each interface was set up when it last ran.
//!
//! At boot xdpd attaches before the network is configured. A native program would then make some
//! drivers refuse the MTU, the channels or the bond's members that follow, and the host would stay off
//! the network. So a device that comes back is attached as it last ran.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xdpd_policy::DeviceName;

use super::devices::{Device, Host};
use super::obstacles::Obstacle;
use super::setup::Shape;
use crate::sys::ethtool::Channels;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastRun {
    /// The boot and the namespace, and the device's index there.
    pub epoch: String,
    pub index: u32,
    pub shape: Shape,
    pub most_channels: Channels,
    pub was_native: bool,
    /// What kept it from native mode.
    pub obstacle: Option<String>,
    /// Whether only the driver's refusal showed that.
    pub is_hidden: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LastRuns {
    pub epoch: String,
    pub all: BTreeMap<DeviceName, LastRun>,
}

/// What keeps a device from native mode without showing on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fallback {
    /// The cause holds for a device of this shape.
    shape: Shape,
    cause: String,
    is_hidden: bool,
    /// The device has just come back, and has yet to get that shape.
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
    /// Empty if, as far as anyone can tell, native mode would work now.
    pub fn why_not_native(&self, device: &Device, fallback: Option<&Fallback>) -> Vec<Obstacle> {
        let mut all = self.obstacles(device);
        all.extend(fallback.filter(|_| all.is_empty()).and_then(|it| it.obstacle(self, device)));
        all
    }
}

impl LastRuns {
    /// The record of an earlier boot, or of a device that was removed.
    fn before(&self, name: &DeviceName, device: &Device) -> Option<&LastRun> {
        self.all.get(name).filter(|last| (&last.epoch, last.index) != (&self.epoch, device.index))
    }

    /// Why a device that has come back must not get a native program, though it might take one now.
    pub fn awaited(&self, name: &DeviceName, host: &Host, device: &Device) -> Option<Fallback> {
        let last = self.before(name, device).filter(|last| last.shape != host.shape(device))?;
        // What let it run natively, such as a private flag, may be gone with the reboot.
        let foreseen = || {
            let obstacles = host.obstacles(&Device { mtu: last.shape.mtu, ..device.clone() });
            let is_new = |it: &Obstacle| !host.obstacles(device).contains(it);
            let cause = obstacles.into_iter().find(is_new)?.cause;
            Some(Fallback { shape: last.shape, cause, is_hidden: false, is_awaited: true })
        };
        last.fallback().map(|it| Fallback { is_awaited: true, ..it }).or_else(foreseen)
    }

    /// What an earlier daemon knew of a link that is in generic mode.
    pub fn inherited(&self, name: &DeviceName, device: &Device) -> Option<Fallback> {
        let is_awaited = self.before(name, device).is_some();
        Some(Fallback { is_awaited, ..self.all.get(name)?.fallback()? })
    }

    /// The fewer channels and the larger MTU that a device which has come back needs before its native
    /// program, if that would keep them from being set afterwards.
    pub fn presets(&self, name: &DeviceName, device: &Device) -> (Option<Channels>, Option<u32>) {
        let last = self.before(name, device).filter(|it| it.was_native && device.program.is_none());
        let Some((last, driver)) = last.zip(device.known_driver()) else { return (None, None) };
        let (Shape { mtu, channels, .. }, setup) = (last.shape, &device.setup);
        let queues = |it: Channels| it.rx + it.tx + 2 * it.combined;
        // With another maximum the machine has been resized, and the old number means nothing.
        let had_fewer =
            last.most_channels == setup.most_channels && queues(channels) < queues(setup.channels);
        (
            (driver.binds_channels && had_fewer).then_some(channels),
            (driver.binds_mtu && mtu > device.mtu).then_some(mtu),
        )
    }

    /// One that is not running may not have been configured yet, or be on its way down.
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
                most_channels: device.setup.most_channels,
                was_native: device.is_native(),
                obstacle: obstacles.first().map(|first| first.cause.clone()),
                is_hidden: !obstacles.is_empty() && host.obstacles(device).is_empty(),
            };
            self.all.insert(name.clone(), run);
        }
    }
}

impl LastRun {
    fn fallback(&self) -> Option<Fallback> {
        let Self { shape, is_hidden, .. } = *self;
        Some(Fallback { shape, cause: self.obstacle.clone()?, is_hidden, is_awaited: false })
    }
}
