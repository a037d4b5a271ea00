//! Per-CPU counters that can gain slots and fields without losing a count.
//!
//! A map cannot be resized, and a copy would miss the packets that arrive meanwhile. So a larger
//! map is pinned beside the old ones, new programs count in the new map, and a read sums all the
//! maps. That includes the maps of earlier releases, which may have fewer fields.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::RwLock;
use xdpd_abi::maps::Spec;
use xdpd_policy::error::Result;

use crate::maps::create::not_ours;
use crate::maps::pins::{self, PinDir};
use crate::sys::bpf::{self, Map};

const GROWTH: u32 = 4;

pub struct Counters<V> {
    pins: PinDir,
    spec: Spec<V>,
    /// Ordered by size. The first is a per-CPU map.
    maps: RwLock<Vec<Arc<Map<V>>>>,
    /// The maps of earlier releases, whose values may be shorter than `V`. After an upgrade, the
    /// old programs count in them until the first swap.
    earlier_versions: Vec<Arc<Map<V>>>,
}

impl<V: Pod> Counters<V> {
    /// Adopts the pinned maps. If there are none, creates one of the size that `spec` gives.
    pub fn open(pins: &PinDir, spec: Spec<V>) -> Result<Self> {
        let open_earlier = |pin: PathBuf| {
            let map = bpf::open_pin(&pin).and_then(Map::with_shorter_values);
            map.map(Arc::new).map_err(|_| not_ours(&pin))
        };
        let counters = Self {
            maps: RwLock::new(vec![Arc::new(pins.open_map(spec)?)]),
            earlier_versions: (pins.earlier_versions(&spec)?.into_iter().map(open_earlier))
                .collect::<Result<_>>()?,
            pins: pins.clone(),
            spec,
        };
        while let Some(next) = counters.longest().shape.entries.checked_mul(GROWTH)
            && counters.path_for(next).exists()
        {
            counters.with_room_for(next)?;
        }
        Ok(counters)
    }

    /// For counters that do not grow. Slots past the per-CPU map go in `shared`, used by all CPUs.
    pub fn with_shared_rest(self, shared: Spec<V>) -> Result<Self> {
        self.maps.write().push(Arc::new(self.pins.open_map(shared)?));
        Ok(self)
    }

    fn path_for(&self, slots: u32) -> PathBuf {
        pins::with_suffix(&self.pins.path_of(&self.spec), slots)
    }

    fn with_slot(&self, slot: u32) -> Vec<Arc<Map<V>>> {
        let maps = self.maps.read();
        let all = maps.iter().chain(&self.earlier_versions);
        all.filter(|map| slot < map.shape.entries).cloned().collect()
    }

    fn longest(&self) -> Arc<Map<V>> {
        let maps = self.maps.read();
        maps[maps.len() - 1].clone()
    }

    /// Returns a map with at least this many slots, for a new program to count in. Creating one is
    /// slow on a host with many CPUs, so the lock is not held meanwhile.
    pub fn with_room_for(&self, slots: u32) -> Result<Arc<Map<V>>> {
        loop {
            let longest = self.longest();
            if slots <= longest.shape.entries {
                return Ok(longest);
            }
            let next = longest.shape.entries * GROWTH;
            let new = self.pins.open_map_at(&self.path_for(next), self.spec.with_entries(next))?;
            let mut maps = self.maps.write();
            if maps.iter().all(|map| map.id != new.id) {
                maps.push(Arc::new(new));
            }
        }
    }

    /// A slot's counts for each CPU. Counts from a shared map are added to the first CPU's.
    pub fn get_all(&self, slot: u32) -> io::Result<Vec<V>> {
        let mut totals = Vec::new();
        for map in self.with_slot(slot) {
            add_each(&mut totals, map.get_all(slot)?);
        }
        Ok(totals)
    }

    pub fn total(&self, slot: u32) -> io::Result<V> {
        self.get_all(slot).map(sum)
    }

    pub fn clear(&self, slot: u32) -> io::Result<()> {
        self.with_slot(slot).iter().try_for_each(|map| map.set(slot, &[]))
    }

    /// Adds to a slot of the first map. This is not atomic, so no program may be using the slot.
    pub fn add(&self, slot: u32, mut values: Vec<V>) -> io::Result<()> {
        let Some(map) = self.with_slot(slot).into_iter().next() else { return Ok(()) };
        add_each(&mut values, map.get_all(slot)?);
        map.set(slot, &values)
    }
}

fn add_each<V: Pod>(totals: &mut Vec<V>, more: Vec<V>) {
    totals.resize(totals.len().max(more.len()), V::zeroed());
    totals.iter_mut().zip(more).for_each(|(total, more)| *total = sum([*total, more]));
}

/// Adds up records that consist of 64-bit counters.
pub fn sum<V: Pod>(records: impl IntoIterator<Item = V>) -> V {
    let mut total = [V::zeroed()];
    for record in records {
        let totals: &mut [u64] = bytemuck::cast_slice_mut(&mut total);
        for (total, count) in totals.iter_mut().zip(bytemuck::cast_slice::<V, u64>(&[record])) {
            *total = total.wrapping_add(*count);
        }
    }
    total[0]
}
