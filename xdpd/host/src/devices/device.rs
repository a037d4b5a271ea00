//! A snapshot of the host's network devices.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xdpd_lists::Prefix;
use xdpd_policy::Mac;

use super::drivers::{DRIVERS, Driver, Need};
use super::topology::Topology;
use crate::sys::ethtool::Channels;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub name: String,
    pub altnames: Vec<String>,
    pub index: u32,
    pub is_ethernet: bool,
    pub is_loopback: bool,
    pub is_bond: bool,
    pub is_vrf: bool,
    pub is_bridge: bool,
    /// The protocol and the id of a VLAN device's tag. `None` too if it sets priorities in the tag.
    pub vlan_tag: Option<[u16; 2]>,
    /// The device is up and has a carrier.
    pub is_running: bool,
    /// How often the carrier has come or gone.
    pub carrier_changes: u32,
    pub is_promiscuous: bool,
    pub mtu: u32,
    /// The index of the bond, bridge or VRF that the device belongs to.
    pub controller: Option<u32>,
    /// The id of the attached XDP program.
    pub program: Option<u32>,
    pub program_is_generic: bool,
    pub mac: Mac,
    /// Pairs of an address and its subnet, such as 192.0.2.1/32 and 192.0.2.0/24.
    pub addresses: Vec<(Prefix, Prefix)>,
    /// The other end of a veth, or the device below a VLAN or macvlan, if it is in this namespace.
    pub peer: Option<u32>,
    /// The larger of the device's sysctl and `conf/all`'s: 0 for off, 1 for strict, else loose.
    pub rp_filter: i32,
    pub forwards_ipv4: bool,
    /// From `conf/all`, because the kernel ignores the device's own sysctl when it forwards IPv6.
    pub forwards_ipv6: bool,
    /// A bit for each `Feature` that the device has now. `None` before Linux 6.3.
    pub xdp_features: Option<u64>,
    pub driver: String,
    pub setup: Setup,
    /// Read only when the device comes up, so that moving an interrupt does not move flows.
    pub topology: Topology,
}

/// The settings of a NIC that decide what XDP can do on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    pub channels: Channels,
    pub(crate) max_channels: Channels,
    pub(crate) has_lro: bool,
    pub(crate) has_hardware_gro: bool,
    pub(crate) has_striding_rq: bool,
    pub(crate) virtual_functions: u32,
    /// The CPUs that serve the interrupts now. `Device::topology` keeps the set from link-up.
    pub interrupt_cpus: BTreeSet<u32>,
}

/// The settings that the network configuration applies at boot, after xdpd has attached. With a
/// native program attached, a driver may refuse to change any of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub mtu: u32,
    pub channels: Channels,
    /// The number of a bond's members.
    pub members: usize,
}

#[derive(Clone, Copy)]
pub enum Feature {
    Basic = 1 << 0,
    /// The device can send redirected frames.
    Transmit = 1 << 2,
    MultiBuffer = 1 << 5,
}

impl Device {
    pub fn is_native(&self) -> bool {
        self.program.is_some() && !self.program_is_generic
    }

    pub fn known_driver(&self) -> Option<&'static Driver> {
        DRIVERS.iter().find(|driver| driver.name == self.driver)
    }

    /// Whether the device sits on top of other devices, and so never has native XDP.
    pub fn is_stacked(&self) -> bool {
        matches!(&*self.driver, "bridge" | "802.1Q VLAN Support" | "macvlan" | "ipvlan")
    }

    fn is_above(&self, lower: &Self) -> bool {
        lower.controller == Some(self.index) || self.peer == Some(lower.index)
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|(own, _)| own.address() == address)
    }

    pub(crate) fn needs(&self) -> &'static [Need] {
        self.known_driver().map_or(&[], |driver| driver.needs)
    }

    pub(crate) fn has(&self, feature: Feature) -> Option<bool> {
        self.xdp_features.map(|all| all & feature as u64 != 0)
    }

    /// The NIC's speed in bits a second, if its driver tells.
    pub fn speed(&self) -> Option<u64> {
        let text = fs::read_to_string(self.sysfs_dir()?.join("speed")).ok()?;
        // An unknown speed reads as -1.
        text.trim()
            .parse::<u32>()
            .ok()
            .filter(|&megabits| megabits > 0)
            .map(|megabits| u64::from(megabits) * 1_000_000)
    }

    /// Returns the device's folder in /sys, or `None` if /sys shows another network namespace.
    pub fn sysfs_dir(&self) -> Option<PathBuf> {
        let dir = Path::new("/sys/class/net").join(&self.name);
        let holds = |file, value: String| {
            fs::read_to_string(dir.join(file)).is_ok_and(|text| text.trim() == value)
        };
        (holds("ifindex", self.index.to_string()) && holds("address", self.mac.to_string()))
            .then_some(dir)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// The devices by index.
    pub devices: BTreeMap<u32, Device>,
    /// The index for each name and altname.
    pub(crate) indexes: BTreeMap<String, u32>,
    pub online_cpus: BTreeSet<u32>,
    pub possible_cpus: u32,
}

impl Host {
    pub(crate) fn new(devices: BTreeMap<u32, Device>, online_cpus: BTreeSet<u32>) -> Self {
        let indexes = devices.values().flat_map(|device| {
            device.altnames.iter().chain([&device.name]).map(|name| (name.clone(), device.index))
        });
        Self { indexes: indexes.collect(), devices, online_cpus, possible_cpus: 0 }
    }

    /// A number that changes whenever a driver may have forgotten the device's native program.
    pub fn resets(&self, device: &Device) -> Option<u32> {
        let forgets = |port: &&Device| port.known_driver().is_some_and(|row| row.forgets_program);
        let ports = self.with_members(device).filter(forgets);
        ports.map(|port| port.carrier_changes).reduce(u32::wrapping_add)
    }

    pub fn shape(&self, device: &Device) -> Shape {
        let members = self.with_members(device).count() - 1;
        Shape { mtu: device.mtu, channels: device.setup.channels, members }
    }

    pub fn by_index(&self, index: u32) -> Option<&Device> {
        self.devices.get(&index)
    }

    /// Whether the kernel forwards IP packets.
    pub fn routes(&self) -> bool {
        self.devices
            .values()
            .any(|device| !device.is_loopback && (device.forwards_ipv4 || device.forwards_ipv6))
    }

    /// The bridge that the device is a port of.
    pub fn bridge_of(&self, port: &Device) -> Option<&Device> {
        self.by_index(port.controller?).filter(|upper| upper.is_bridge)
    }

    /// Whether the interface is a port of a bridge.
    pub fn is_bridged(&self, name: &str) -> bool {
        self.device(name).and_then(|port| self.bridge_of(port)).is_some()
    }

    /// The device itself and, for a bond, the members on which its packets arrive.
    pub fn with_members<'a>(&'a self, device: &'a Device) -> impl Iterator<Item = &'a Device> {
        let others = device.is_bond.then(|| self.devices.values()).into_iter().flatten();
        std::iter::once(device).chain(others.filter(|other| other.controller == Some(device.index)))
    }

    /// Whether packets for a local address may arrive on `device`. True if the address is on that
    /// device, on one above it (such as a bridge over a VLAN), on the loopback, or on no device.
    pub fn may_receive(&self, device: &Device, address: IpAddr) -> bool {
        let (mut reached, mut next) = (BTreeSet::new(), vec![device]);
        while let Some(lower) = next.pop() {
            if reached.insert(lower.index) {
                next.extend(self.devices.values().filter(|upper| upper.is_above(lower)));
            }
        }
        let mut owners =
            self.devices.values().filter(|owner| owner.has_address(address)).peekable();
        owners.peek().is_none()
            || owners.any(|owner| owner.is_loopback || reached.contains(&owner.index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_reached_through_the_devices_below_it() {
        let address = IpAddr::from([192, 0, 2, 1]);
        let devices = [
            Device { index: 1, ..Device::default() },
            Device { index: 2, peer: Some(1), controller: Some(3), ..Device::default() },
            Device {
                index: 3,
                addresses: vec![(address.into(), address.into())],
                ..Device::default()
            },
            Device { index: 4, ..Device::default() },
        ];
        let host = Host::new(
            devices.iter().map(|device| (device.index, device.clone())).collect(),
            [].into(),
        );
        assert_eq!(
            devices.map(|device| host.may_receive(&device, address)),
            [true, true, true, false]
        );
    }
}
