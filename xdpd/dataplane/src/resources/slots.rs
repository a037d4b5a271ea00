//! Gives each rule and device a place among the counters, which it keeps whatever else changes.
//!
//! The owners are written down in a pinned map, so they last exactly as long as the counts do.

use std::collections::BTreeSet;
use std::io;

use foldhash::{HashMap, HashSet};
use sha2::{Digest, Sha256};
use xdpd_abi::ledger::SlotKey;
use xdpd_policy::Policy;

use crate::sys::bpf::Map;

const FREE: SlotKey = [0; 16];

/// For a rule or a pool.
pub fn name_key(name: &str) -> SlotKey {
    let digest = Sha256::digest(name);
    std::array::from_fn(|at| digest[at])
}

/// The name itself. An altname that is too long for that keeps its start, and gets a hash.
pub fn device_key(name: &str) -> SlotKey {
    if name.len() > size_of::<SlotKey>() {
        let hash = u32::from_be_bytes(bytemuck::pod_read_unaligned(&name_key(name)[..4]));
        return device_key(&format!("{}:{hash:08x}", &name[..name.floor_char_boundary(7)]));
    }
    std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0))
}

pub fn device_name(key: &SlotKey) -> String {
    String::from_utf8_lossy(key).trim_end_matches('\0').to_owned()
}

pub struct Slots {
    pub taken: HashMap<SlotKey, u32>,
    free: BTreeSet<u32>,
    /// Those that the running programs count in.
    in_use: HashSet<SlotKey>,
}

impl Slots {
    /// Slots below `first` are never given out.
    pub fn read(owners: &Map<SlotKey>, first: u32) -> io::Result<Self> {
        let mut slots =
            Self { taken: HashMap::default(), free: BTreeSet::new(), in_use: HashSet::default() };
        for slot in first..owners.shape.entries {
            match owners.get(slot)?.filter(|key| *key != FREE) {
                Some(key) => drop(slots.taken.insert(key, slot)),
                None => drop(slots.free.insert(slot)),
            }
        }
        Ok(slots)
    }

    /// A slot for each key. `clear` empties one that changes hands.
    pub fn claim(
        &mut self,
        owners: &Map<SlotKey>,
        keys: &[SlotKey],
        clear: impl Fn(u32) -> io::Result<()>,
    ) -> io::Result<Vec<u32>> {
        let wanted: HashSet<&SlotKey> = keys.iter().collect();
        let is_idle = |key: &&SlotKey| !wanted.contains(key) && !self.in_use.contains(*key);
        let mut idle: Vec<SlotKey> = self.taken.keys().filter(is_idle).copied().collect();
        let mut claim = |key: &SlotKey| {
            if let Some(&slot) = self.taken.get(key) {
                return Ok(slot);
            }
            let slot = self.free.pop_first().or_else(|| self.taken.remove(&idle.pop()?));
            let slot = slot.ok_or_else(|| io::Error::other("every counter slot is in use"))?;
            clear(slot).and_then(|()| owners.set(slot, &[*key])).inspect_err(|_| {
                self.free.insert(slot);
            })?;
            self.taken.insert(*key, slot);
            Ok(slot)
        };
        keys.iter().map(&mut claim).collect()
    }

    /// The other slots keep their counts until they are needed.
    pub fn mark_in_use(&mut self, keys: &[SlotKey]) {
        self.in_use = keys.iter().copied().collect();
    }

    /// The same while packets may still be counted in those from before.
    pub fn mark_in_use_too(&mut self, keys: &[SlotKey]) {
        self.in_use.extend(keys);
    }

    /// Takes all other slots from their owners, so that a name that returns starts from zero. They
    /// come back through [`Self::give_back`], once no packet can be counted in them.
    pub fn keep_only(&mut self, owners: &Map<SlotKey>, keys: &[SlotKey]) -> Vec<u32> {
        self.mark_in_use(keys);
        let idle = self.taken.extract_if(|key, _| !self.in_use.contains(key)).map(|(_, slot)| slot);
        // Should this fail, the slot's next owner overwrites it.
        idle.inspect(|&slot| drop(owners.set(slot, &[FREE]))).collect()
    }

    pub fn give_back(&mut self, slots: Vec<u32>) {
        self.free.extend(slots);
    }
}

/// The owners of a policy's slots.
pub struct SlotKeys {
    pub devices: Vec<SlotKey>,
    pub rules: Vec<SlotKey>,
    pub pools: Vec<SlotKey>,
    pub spills: Vec<SlotKey>,
}

impl SlotKeys {
    pub fn of(policy: &Policy) -> Self {
        Self {
            devices: policy.devices().iter().map(|name| device_key(name)).collect(),
            rules: policy.rules.iter().map(|rule| name_key(&rule.name)).collect(),
            pools: policy.adaptive_pools().map(|(name, _)| name_key(name)).collect(),
            spills: policy.spilling_pools().map(|name| name_key(name)).collect(),
        }
    }
}
