//! Gives each rule, device and pool a slot in the counter maps, which it keeps across changes.
//!
//! A pinned map records each slot's owner, so the assignment lasts exactly as long as the counts.

use std::collections::BTreeSet;
use std::io;

use foldhash::{HashMap, HashSet};
use sha2::{Digest, Sha256};
use xdpd_abi::ledger::SlotKey;
use xdpd_policy::Policy;

use crate::sys::bpf::Map;

const FREE: SlotKey = [0; 16];

/// The key of a rule or a pool, which is a hash of its name.
pub fn name_key(name: &str) -> SlotKey {
    let digest = Sha256::digest(name);
    std::array::from_fn(|at| digest[at])
}

/// A device's key is its name. An altname that is too long is cut short, and ends in a hash.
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

#[derive(Default)]
pub struct Slots {
    pub taken: HashMap<SlotKey, u32>,
    free: BTreeSet<u32>,
    /// The owners whose counters the running programs may update.
    in_use: HashSet<SlotKey>,
}

impl Slots {
    /// Slots below `first` are never given out.
    pub fn read(owners: &Map<SlotKey>, first: u32) -> io::Result<Self> {
        let mut slots = Self::default();
        for slot in first..owners.shape.entries {
            match owners.get(slot)?.filter(|key| *key != FREE) {
                Some(key) => drop(slots.taken.insert(key, slot)),
                None => drop(slots.free.insert(slot)),
            }
        }
        Ok(slots)
    }

    /// Returns each key's slot, assigning one where needed. `clear` zeroes a slot for a new owner.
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

    /// Marks only these owners as in use. The rest keep their counts until their slots are reused.
    pub fn mark_in_use(&mut self, keys: &[SlotKey]) {
        self.in_use = keys.iter().copied().collect();
    }

    /// Marks these owners as in use too. Earlier owners stay marked, for the packets in flight.
    pub fn mark_in_use_too(&mut self, keys: &[SlotKey]) {
        self.in_use.extend(keys);
    }

    /// Takes the slots away from all other owners, so that a name that comes back starts from zero.
    /// Pass the returned slots to [`Self::give_back`] after a grace period.
    pub fn keep_only(&mut self, owners: &Map<SlotKey>, keys: &[SlotKey]) -> Vec<u32> {
        self.mark_in_use(keys);
        let idle = self.taken.extract_if(|key, _| !self.in_use.contains(key)).map(|(_, slot)| slot);
        // A failed write does no harm, since the slot's next owner overwrites the record.
        idle.inspect(|&slot| drop(owners.set(slot, &[FREE]))).collect()
    }

    pub fn give_back(&mut self, slots: Vec<u32>) {
        self.free.extend(slots);
    }
}

/// The keys of everything in a policy that needs a slot.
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
