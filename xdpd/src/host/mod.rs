//! The machine as it is now: its network devices, its CPUs and the daemon's privileges.

pub mod capabilities;
mod features;
mod names;
mod netlink;
pub mod nic;
mod prober;
mod rtnetlink;
pub mod topology;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use xdpd_lists::Prefix;

pub use prober::Prober;
pub use rtnetlink::watch;

use crate::error::{Context, Result, error};
use crate::policy::{Cpus, Mac};
use topology::Topology;

/// Drivers that set up their XDP transmit queues only while a program is attached.
const TRANSMIT_WITH_PROGRAM: [&str; 14] = [
    "atlantic",
    "bnxt_en",
    "ena",
    "gve",
    "i40e",
    "ice",
    "idpf",
    "igb",
    "igc",
    "ixgbe",
    "mana",
    "qede",
    "virtio_net",
    "vmxnet3",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub name: String,
    pub altnames: Vec<String>,
    pub index: u32,
    pub is_ethernet: bool,
    pub is_loopback: bool,
    pub is_bond: bool,
    /// Both set up and with a carrier.
    pub is_running: bool,
    pub is_promiscuous: bool,
    pub mtu: u32,
    /// The index of its bond or bridge.
    pub controller: Option<u32>,
    /// The id of its XDP program.
    pub program: Option<u32>,
    pub program_is_generic: bool,
    pub mac: Mac,
    /// Its own addresses, each with its subnet.
    pub addresses: Vec<(Prefix, Prefix)>,
    /// The other end of a veth, if that is in this namespace.
    pub peer: Option<u32>,
    /// Whether it takes redirected frames now, where the kernel can tell.
    pub can_transmit: Option<bool>,
    pub driver: String,
    /// As it was when the device came up, so that moving an interrupt does not move flows.
    pub topology: Topology,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// By index.
    pub devices: BTreeMap<u32, Device>,
    /// By name and by altname.
    indexes: BTreeMap<String, u32>,
    pub online_cpus: BTreeSet<u32>,
}

impl Host {
    fn new(devices: BTreeMap<u32, Device>, online_cpus: BTreeSet<u32>) -> Self {
        let indexes = devices.values().flat_map(|device| {
            device.altnames.iter().chain([&device.name]).map(|name| (name.clone(), device.index))
        });
        Self { indexes: indexes.collect(), devices, online_cpus }
    }

    pub fn needs_program_to_transmit(&self, device: &Device) -> bool {
        self.with_members(device).any(|port| TRANSMIT_WITH_PROGRAM.contains(&&*port.driver))
    }

    pub fn by_index(&self, index: u32) -> Option<&Device> {
        self.devices.get(&index)
    }

    /// The device itself and, for a bond, the members on which its packets arrive.
    pub fn with_members<'a>(&'a self, device: &'a Device) -> impl Iterator<Item = &'a Device> {
        let is_member = |other: &&Device| device.is_bond && other.controller == Some(device.index);
        std::iter::once(device).chain(self.devices.values().filter(is_member))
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

pub fn online_cpus() -> Result<BTreeSet<u32>> {
    cpu_list("/sys/devices/system/cpu/online")
}

/// In the order of the values of a per-CPU map.
pub fn possible_cpus() -> Result<BTreeSet<u32>> {
    cpu_list("/sys/devices/system/cpu/possible")
}

fn cpu_list(path: &str) -> Result<BTreeSet<u32>> {
    let text = fs::read_to_string(path).context(format_args!("cannot read {path}"))?;
    text.trim().parse().map(|Cpus(cpus)| cpus).map_err(|cause| error!(Failed, "{path}: {cause}"))
}

/// Tells the daemon's network namespace from all others that exist now.
pub fn namespace_inode() -> Result<u32> {
    let path = "/proc/self/ns/net";
    Ok(fs::metadata(path).context(format_args!("cannot look at {path}"))?.ino() as u32)
}

/// Device indexes mean the same for as long as this stays the same.
pub fn epoch() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    let boot = fs::read_to_string(path).context(format_args!("cannot read {path}"))?;
    Ok(format!("{} {}", boot.trim(), namespace_inode()?))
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
