//! The network devices, as they were when the host was last looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use xdpd_lists::Prefix;

use super::drivers::{Driver, Need};
use super::features::Feature;
use super::setup::{Setup, Shape};
use super::topology::Topology;
use xdpd_policy::Mac;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub name: String,
    pub altnames: Vec<String>,
    pub index: u32,
    pub is_ethernet: bool,
    pub is_loopback: bool,
    pub is_bond: bool,
    pub is_vrf: bool,
    /// Both set up and with a carrier.
    pub is_running: bool,
    /// How often its carrier has come or gone.
    pub carrier_changes: u32,
    pub is_promiscuous: bool,
    pub mtu: u32,
    /// The index of its bond, bridge or VRF.
    pub controller: Option<u32>,
    /// The id of its XDP program.
    pub program: Option<u32>,
    pub program_is_generic: bool,
    pub mac: Mac,
    /// Its own addresses, each with its subnet.
    pub addresses: Vec<(Prefix, Prefix)>,
    /// The other end of a veth, if that is in this namespace.
    pub peer: Option<u32>,
    /// The one in effect: 0 for off, 1 for strict, and else loose.
    pub rp_filter: i32,
    pub forwards_ipv4: bool,
    /// The kernel goes by the setting for all devices, whatever this one's is.
    pub forwards_ipv6: bool,
    /// A bit for each [`Feature`] that it has now. The kernel can tell from Linux 6.3 on.
    pub xdp_features: Option<u64>,
    pub driver: String,
    pub setup: Setup,
    /// As it was when the device came up, so that moving an interrupt does not move flows.
    pub topology: Topology,
}

impl Device {
    pub fn is_native(&self) -> bool {
        self.program.is_some() && !self.program_is_generic
    }

    pub fn known_driver(&self) -> Option<&'static Driver> {
        Driver::named(&self.driver)
    }

    /// Whether it lies on top of other devices, and never has XDP of its own.
    pub fn is_stacked(&self) -> bool {
        matches!(&*self.driver, "bridge" | "802.1Q VLAN Support" | "macvlan" | "ipvlan")
    }

    pub fn needs(&self) -> &'static [Need] {
        self.known_driver().map_or(&[], |driver| driver.needs)
    }

    pub(super) fn has(&self, feature: Feature) -> Option<bool> {
        self.xdp_features.map(|all| all & feature as u64 != 0)
    }

    /// Its folder, unless /sys shows the devices of another network namespace.
    pub fn sysfs_dir(&self) -> Option<PathBuf> {
        let dir = Path::new("/sys/class/net").join(&self.name);
        let holds = |file, value: String| {
            fs::read_to_string(dir.join(file)).is_ok_and(|it| it.trim() == value)
        };
        (holds("ifindex", self.index.to_string()) && holds("address", self.mac.to_string()))
            .then_some(dir)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// By index.
    pub devices: BTreeMap<u32, Device>,
    /// By name and by altname.
    pub(super) indexes: BTreeMap<String, u32>,
    pub online_cpus: BTreeSet<u32>,
    pub possible_cpus: u32,
}

impl Host {
    pub(super) fn new(devices: BTreeMap<u32, Device>, online_cpus: BTreeSet<u32>) -> Self {
        let indexes = devices.values().flat_map(|device| {
            device.altnames.iter().chain([&device.name]).map(|name| (name.clone(), device.index))
        });
        Self { indexes: indexes.collect(), devices, online_cpus, possible_cpus: 0 }
    }

    /// A number that changes whenever a driver may have forgotten the device's native program.
    pub fn resets(&self, device: &Device) -> Option<u32> {
        let forgets = |port: &&Device| port.known_driver().is_some_and(|it| it.forgets_program);
        self.with_members(device)
            .filter(forgets)
            .map(|it| it.carrier_changes)
            .reduce(u32::wrapping_add)
    }

    pub fn shape(&self, device: &Device) -> Shape {
        let members = self.with_members(device).count() - 1;
        Shape { mtu: device.mtu, channels: device.setup.channels, members }
    }

    pub fn by_index(&self, index: u32) -> Option<&Device> {
        self.devices.get(&index)
    }

    /// The device itself and, for a bond, the members on which its packets arrive.
    pub fn with_members<'a>(&'a self, device: &'a Device) -> impl Iterator<Item = &'a Device> {
        let others = device.is_bond.then(|| self.devices.values()).into_iter().flatten();
        std::iter::once(device).chain(others.filter(|other| other.controller == Some(device.index)))
    }

    /// Whether packets to one of this host's addresses may come in on a device. The address may also
    /// be on the loopback, or on what is stacked above the device, such as a bridge over a VLAN.
    pub fn may_receive(&self, device: &Device, address: IpAddr) -> bool {
        let has_it = |it: &&Device| it.addresses.iter().any(|own| own.0.address() == address);
        let (mut reached, mut next) = (BTreeSet::new(), vec![device]);
        while let Some(lower) = next.pop() {
            let is_above =
                |it: &&Device| Some(it.index) == lower.controller || it.peer == Some(lower.index);
            if reached.insert(lower.index) {
                next.extend(self.devices.values().filter(is_above));
            }
        }
        let mut holders = self.devices.values().filter(has_it).peekable();
        holders.peek().is_none() || holders.any(|it| it.is_loopback || reached.contains(&it.index))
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
        let host = Host::new(devices.iter().map(|it| (it.index, it.clone())).collect(), [].into());
        assert_eq!(devices.map(|it| host.may_receive(&it, address)), [true, true, true, false]);
    }
}
