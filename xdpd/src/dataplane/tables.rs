//! The maps that belong to one policy, and go when its programs do.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY_OF_MAPS, BPF_MAP_TYPE_DEVMAP};
use xdpd_abi::settings::Settings;
use xdpd_abi::trie::Cell;

use super::ledger::RedirectTarget;
use super::wiring::Wiring;
use crate::compile::{Inputs, RuleTables, SetTable};
use crate::error::{Context, Result};
use crate::host::Device;
use crate::policy::{DeviceName, ForwardBalance, Policy, Sets};
use crate::sys::bpf::{Map, MapShape, create_map};
use crate::sys::mapped::MappedArray;

/// The sets' trie in a map of its own, ready to be swapped in.
pub type SetMap = SetTable<MappedArray>;

/// Needs no dataplane, so a large one can be built while that goes on working.
pub fn build_sets(sets: &Sets) -> Result<SetMap> {
    SetTable::build(sets, |cells| {
        let map = MappedArray::create("xdpd_sets", size_of::<Cell>() as u32, cells);
        map.context(format_args!("cannot get {} MiB for the sets", (cells >> 15) + 1))
    })
}

/// Everything but the sets.
pub struct Tables {
    pub rules: RuleTables<MappedArray>,
    broadcasts: Option<Map<u32>>,
}

impl Tables {
    pub fn build(inputs: &Inputs<'_>, wiring: &Wiring) -> Result<Self> {
        let rules = RuleTables::compile(inputs, |bytes| {
            let map = MappedArray::create("xdpd_rules", bytes as u32, 1);
            map.context(format_args!("cannot get {} MiB for the rules", (bytes >> 20) + 1))
        })?;
        let broadcasts = broadcasts(inputs.policy, wiring).context("cannot set up a broadcast")?;
        Ok(Self { rules, broadcasts })
    }

    /// By their names in the object.
    pub fn maps<'a>(&'a self, sets: &'a SetMap) -> Vec<(&'static str, BorrowedFd<'a>)> {
        let mut maps = vec![("SETS", sets.arena.words.as_fd())];
        maps.extend(self.broadcasts.iter().map(|map| ("BROADCASTS", map.as_fd())));
        maps
    }

    pub fn settings(
        &self,
        sets: &SetMap,
        name: &DeviceName,
        device: &Device,
        generic: bool,
    ) -> Settings {
        let mut settings = Settings { set_roots: sets.roots, ..self.rules.settings[name] };
        settings.rules_map = self.rules.words.as_fd().as_raw_fd() as u32;
        settings.interface.generic = generic.into();
        settings.interface.index = device.index;
        settings.interface.mac = bytemuck::cast::<_, [u16; 3]>(device.mac.0).map(u32::from);
        settings
    }
}

/// The kernel broadcasts to a whole devmap, so each such forward has its own, in the policy's order.
fn broadcasts(policy: &Policy, wiring: &Wiring) -> std::io::Result<Option<Map<u32>>> {
    let mut devmaps = Vec::new();
    for (name, _) in
        policy.forwards.iter().filter(|(_, it)| it.balance() == ForwardBalance::Broadcast)
    {
        let devices = &wiring.forwards[name];
        let (value_size, entries) =
            (size_of::<RedirectTarget>() as u32, devices.len().max(1) as u32);
        let shape = MapShape { kind: BPF_MAP_TYPE_DEVMAP as u32, value_size, entries, flags: 0 };
        let devmap = Map::new(create_map("xdpd_broadcast", shape, None)?)?;
        for (key, device) in (0..).zip(devices) {
            super::wiring::add_device(&devmap, key, wiring.egress[device])?;
        }
        devmaps.push(devmap);
    }
    let Some(template) = devmaps.first() else { return Ok(None) };
    let (kind, entries) = (BPF_MAP_TYPE_ARRAY_OF_MAPS as u32, devmaps.len() as u32);
    let shape = MapShape { kind, value_size: 4, entries, flags: 0 };
    let outer = Map::new(create_map("xdpd_broadcasts", shape, Some(template.as_fd()))?)?;
    for (key, devmap) in (0..).zip(&devmaps) {
        outer.set(key, &[devmap.as_fd().as_raw_fd() as u32])?;
    }
    Ok(Some(outer))
}
