//! The settings of a NIC that decide what XDP can do on it.

use std::collections::BTreeSet;
use std::fs;

use serde::{Deserialize, Serialize};

use super::devices::Device;
use super::drivers::Need;
use super::nic::Setting;
use super::topology::Topology;
use crate::sys::ethtool::{self, Channels, Features};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    pub channels: Channels,
    pub max_channels: Channels,
    pub has_lro: bool,
    pub has_hardware_gro: bool,
    pub has_striding_rq: bool,
    pub virtual_functions: u32,
    /// The CPUs that serve the interrupts now. `Device::topology` has those from when it came up.
    pub interrupt_cpus: BTreeSet<u32>,
}

impl Setup {
    /// Reads a NIC's settings. A setting that the driver does not report counts as off.
    pub fn of(device: &Device) -> Self {
        let (name, needs) = (&device.name, device.needs());
        let (channels, max_channels) = ethtool::channels(name).unwrap_or_default();
        let features = Features::of(name);
        let is_on = |setting: Setting| {
            features.as_ref().is_ok_and(|features| features.is_active(&setting.to_string()))
        };
        let functions = || {
            let dir = needs.contains(&Need::NoVirtualFunctions).then(|| device.sysfs_dir())??;
            fs::read_to_string(dir.join("device/sriov_numvfs")).ok()?.trim().parse().ok()
        };
        // Most devices are virtual and have no interrupts, so skip /sys for them.
        let dir =
            (!device.topology.interrupt_cpus.is_empty()).then(|| device.sysfs_dir()).flatten();
        Self {
            interrupt_cpus: dir.map(Topology::of).unwrap_or_default().interrupt_cpus,
            channels,
            max_channels,
            has_lro: is_on(Setting::Lro),
            has_hardware_gro: is_on(Setting::HardwareGro),
            has_striding_rq: needs.iter().any(|need| matches!(need, Need::NoStridingRq(_)))
                && ethtool::private_flag(name, "rx_striding_rq").unwrap_or(false),
            virtual_functions: functions().unwrap_or(0),
        }
    }
}

/// The settings that the network configuration applies at boot, after xdpd has attached. A native
/// program can make a driver refuse each of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub mtu: u32,
    pub channels: Channels,
    /// The number of a bond's members.
    pub members: usize,
}
