//! Assigns an adaptive pool's hash buckets to CPUs, in a pinned map that outlives the daemon.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use xdpd_abi::ledger::{self, BUCKETS};
use xdpd_abi::tables::Target;

use crate::sys::mapped::MappedArray;
use xdpd_compile::{Placement, assign_cpus};
use xdpd_policy::{Name, Policy};

const WORDS: usize = size_of::<ledger::Steering>() / 8;

#[derive(Clone, Debug, PartialEq)]
pub struct SteeredPool {
    pub slot: u32,
    pub cpus: Vec<u32>,
    pub wake_rate: u32,
}

impl SteeredPool {
    pub fn all_of(policy: &Policy, placement: &Placement) -> BTreeMap<Name, Self> {
        let pools = policy.adaptive_pools().map(|(name, pool)| {
            let (slot, cpus) = (placement.steering_slots[name], placement.pools[name].clone());
            (name.clone(), Self { slot, cpus, wake_rate: pool.wake_rate() })
        });
        pools.collect()
    }
}

pub struct Steering {
    map: MappedArray<AtomicU64>,
    /// Locked while buckets are moved, so that none is moved to a CPU that has just left its pool.
    pub pools: Mutex<BTreeMap<Name, SteeredPool>>,
    /// Recent packets per second for each pool and CPU, as the balancer last measured them.
    pub rates: Mutex<BTreeMap<Name, BTreeMap<u32, f64>>>,
}

/// A bucket's word at one moment. The low 16 bits are its CPU, and the rest counts its packets.
#[derive(Clone, Copy, PartialEq)]
pub struct BucketReading(u64);

impl BucketReading {
    pub fn cpu(self) -> u32 {
        (self.0 as u16).into()
    }

    pub fn packets_since(self, earlier: Self) -> u64 {
        (self.0 & !0xFFFF).wrapping_sub(earlier.0 & !0xFFFF) / ledger::Steering::PACKET
    }

    fn on(self, cpu: u32) -> u64 {
        self.0 & !0xFFFF | u64::from(cpu)
    }
}

impl Steering {
    pub fn new(map: MappedArray<AtomicU64>) -> Self {
        Self { map, pools: Mutex::default(), rates: Mutex::default() }
    }

    fn words(&self, slot: u32) -> (&[AtomicU64], &AtomicU64) {
        let words = &self.map[slot as usize * WORDS..][..WORDS];
        (&words[..BUCKETS], &words[BUCKETS])
    }

    pub fn read(&self, slot: u32) -> Vec<BucketReading> {
        self.words(slot).0.iter().map(|word| BucketReading(word.load(SeqCst))).collect()
    }

    pub fn moves(&self, slot: u32) -> u64 {
        self.words(slot).1.load(SeqCst)
    }

    /// Moves a bucket to another CPU, unless the bucket has had a packet since the reading `was`.
    pub fn move_if_idle(&self, slot: u32, bucket: usize, was: BucketReading, to: u32) -> bool {
        let (buckets, moves) = self.words(slot);
        let moved = buckets[bucket].compare_exchange(was.0, was.on(to), SeqCst, SeqCst).is_ok();
        moves.fetch_add(moved.into(), SeqCst);
        moved
    }

    /// Empties a slot that no program uses.
    pub fn clear(&self, slot: u32) {
        let (buckets, moves) = self.words(slot);
        buckets.iter().for_each(|word| word.store(Target::NOWHERE.into(), SeqCst));
        moves.store(0, SeqCst);
    }

    /// Replaces the pools. A bucket whose CPU has left the pool is moved at once.
    pub fn set_pools(&self, new: BTreeMap<Name, SteeredPool>) {
        let mut pools = self.pools.lock();
        for pool in new.values().filter(|pool| !pool.cpus.is_empty()) {
            for (word, home) in self.words(pool.slot).0.iter().zip(assign_cpus(&pool.cpus)) {
                let is_orphaned = |was| !pool.cpus.contains(&BucketReading(was).cpu());
                let move_if_orphaned = |was| is_orphaned(was).then(|| BucketReading(was).on(home));
                let _ = word.try_update(SeqCst, SeqCst, move_if_orphaned);
            }
        }
        *pools = new;
    }
}
