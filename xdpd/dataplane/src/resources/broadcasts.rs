//! One devmap for each broadcasting `forward:` target, as the kernel broadcasts to a whole devmap.

use std::io;
use std::os::fd::AsFd;

use xdpd_abi::ledger::RedirectTarget;
use xdpd_abi::maps::{BROADCASTS, DEVICES};

use super::ledger::add_device;
use crate::maps::create::shape;
use crate::sys::bpf::{self, Map, create_map};

pub struct Broadcasts {
    pub members: Vec<Vec<u32>>,
    devmaps: Vec<Map<RedirectTarget>>,
    /// The map that holds the devmaps. `None` if no `forward:` target broadcasts.
    pub outer: Option<Map<u32>>,
}

impl Broadcasts {
    /// `members` holds the device indexes of each broadcasting target, in the policy's order.
    pub fn create(members: &[Vec<u32>]) -> io::Result<Self> {
        let mut devmaps = Vec::new();
        for devices in members {
            let shape = shape(&DEVICES.with_entries(devices.len().max(1) as u32));
            let devmap = Map::new(create_map("xdpd_broadcast", shape, None)?)?;
            (0..).zip(devices).try_for_each(|(key, &index)| add_device(&devmap, key, index))?;
            devmaps.push(devmap);
        }
        let Some(template) = devmaps.first() else {
            return Ok(Self { members: members.into(), devmaps, outer: None });
        };
        let shape = shape(&BROADCASTS.with_entries(devmaps.len() as u32));
        let outer = Map::new(create_map("xdpd_broadcasts", shape, Some(template.as_fd()))?)?;
        for (key, devmap) in (0..).zip(&devmaps) {
            outer.set(key, &[bpf::raw(devmap)])?;
        }
        Ok(Self { members: members.into(), devmaps, outer: Some(outer) })
    }

    /// Whether every entry is still there. The kernel removes an entry when its device is deleted,
    /// and does not restore it for a new device with the same index.
    pub fn has_all_devices(&self) -> bool {
        self.devmaps.iter().zip(&self.members).all(|(devmap, devices)| {
            (0..devices.len() as u32).all(|key| matches!(devmap.get(key), Ok(Some(_))))
        })
    }
}
