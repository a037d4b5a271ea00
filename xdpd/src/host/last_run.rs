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
                .then(|| format!("it is not configured yet, and when it last ran: {}", self.cause)),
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
        Some(Fallback { is_awaited: true, ..last.fallback()? })
    }

    /// What an earlier daemon knew of a link that is in generic mode.
    pub fn inherited(&self, name: &DeviceName, device: &Device) -> Option<Fallback> {
        let is_awaited = self.before(name, device).is_some();
        Some(Fallback { is_awaited, ..self.all.get(name)?.fallback()? })
    }

    /// The fewer channels that a device which has come back needs before its native program.
    pub fn channels(&self, name: &DeviceName, device: &Device) -> Option<Channels> {
        let last = self.before(name, device).filter(|last| last.was_native)?.shape.channels;
        let queues = |it: Channels| it.rx + it.tx + 2 * it.combined;
        let is_bound = device.known_driver()?.binds_channels && device.program.is_none();
        (is_bound && (1..queues(device.setup.channels)).contains(&queues(last))).then_some(last)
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
                was_native: device.program.is_some() && !device.program_is_generic,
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
