//! Per-CPU counters that take memory only for as many slots as have been needed.
//!
//! A map cannot grow, and copying one would miss the packets in between. So a longer map is pinned
//! beside the old ones, new programs count in that, and a reading adds them all up.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_PERCPU_ARRAY};
use bytemuck::Pod;
use xdpd_policy::error::Result;

use super::pins::pinned;
use crate::sys::bpf::Map;

const GROWTH: u32 = 4;

pub struct Counters<V> {
    dir: PathBuf,
    name: &'static str,
    /// The first is a per-CPU map, and the last the longest.
    maps: RwLock<Vec<Arc<Map<V>>>>,
}

impl<V: Pod> Counters<V> {
    /// Adopts what is pinned, or else starts with so many slots.
    pub fn open(dir: &Path, name: &'static str, slots: u32) -> Result<Self> {
        let first = Arc::new(pinned(dir, name, BPF_MAP_TYPE_PERCPU_ARRAY, slots, 0)?);
        let counters = Self { dir: dir.to_owned(), name, maps: RwLock::new(vec![first]) };
        while let Some(next) = counters.longest().shape.entries.checked_mul(GROWTH)
            && dir.join(counters.pin_name(next)).exists()
        {
            counters.with_room_for(next)?;
        }
        Ok(counters)
    }

    /// For counters that never grow: the other slots are in a map that all CPUs share.
    pub fn with_shared_rest(self, slots: u32) -> Result<Self> {
        let name = format!("shared_{}", self.name);
        let shared = Arc::new(pinned(&self.dir, &name, BPF_MAP_TYPE_ARRAY, slots, 0)?);
        self.maps.write().unwrap_or_else(PoisonError::into_inner).push(shared);
        Ok(self)
    }

    fn pin_name(&self, slots: u32) -> String {
        format!("{}-{slots}", self.name)
    }

    fn with_slot(&self, slot: u32) -> Vec<Arc<Map<V>>> {
        let maps = self.maps.read().unwrap_or_else(PoisonError::into_inner);
        maps.iter().filter(|map| slot < map.shape.entries).cloned().collect()
    }

    fn longest(&self) -> Arc<Map<V>> {
        let maps = self.maps.read().unwrap_or_else(PoisonError::into_inner);
        maps[maps.len() - 1].clone()
    }

    /// The map for a new program. Making one is slow with many CPUs, so readers go on meanwhile.
    pub fn with_room_for(&self, slots: u32) -> Result<Arc<Map<V>>> {
        loop {
            let longest = self.longest();
            if slots <= longest.shape.entries {
                return Ok(longest);
            }
            let next = longest.shape.entries * GROWTH;
            let map = pinned(&self.dir, &self.pin_name(next), BPF_MAP_TYPE_PERCPU_ARRAY, next, 0)?;
            let mut maps = self.maps.write().unwrap_or_else(PoisonError::into_inner);
            if maps.iter().all(|it| it.id != map.id) {
                maps.push(Arc::new(map));
            }
        }
    }

    /// By CPU. What the CPUs share counts for the first.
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

    /// For one of the first slots, in which no packet is counted.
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
