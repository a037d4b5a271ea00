//! The maps. The daemon creates each one at its real size and hands it to the loader.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, CpuMap, DevMap, HashMap, PerCpuArray, PerCpuHashMap};
use xdpd_abi::ledger::{
    Bucket, BucketLine, Bulks, DeviceRole, Events, Outcomes, ProgramOwner, Thread, Traffic,
};
use xdpd_abi::tables::MAX_LIMITS;
use xdpd_abi::trie::{CELL_WORDS, Cell, Cells, Entry, Path};

use super::atomic::Shared;

/// One value, as long as the compiled rules.
#[map]
pub(super) static RULES: Array<u64> = Array::with_max_entries(1, 0);
#[map]
static SETS: Array<Cell> = Array::with_max_entries(1, 0);

#[map]
pub static CPUS: CpuMap = CpuMap::with_max_entries(1, 0);
#[map]
pub static DEVICES: DevMap = DevMap::with_max_entries(1, 0);
#[map]
pub static TURNS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static BUCKETS: Array<BucketLine> = Array::with_max_entries(1, 0);

#[map]
pub static OUTCOMES: PerCpuArray<Outcomes> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static RULE_TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static EVENTS: PerCpuArray<Events> = PerCpuArray::with_max_entries(1, 0);
/// By destination CPU.
#[map]
pub static ENQUEUES: PerCpuArray<Bulks> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static THREADS: PerCpuArray<Thread> = PerCpuArray::with_max_entries(1, 0);
#[map]
static TRANSMITS: PerCpuHashMap<u32, Bulks> = PerCpuHashMap::with_max_entries(1, 0);
#[map]
pub static OWNERS: HashMap<u32, ProgramOwner> = HashMap::with_max_entries(1, 0);
#[map]
pub static ROLES: HashMap<u32, DeviceRole> = HashMap::with_max_entries(1, 0);

/// Changes this CPU's value.
#[inline(always)]
pub fn update<T>(map: &PerCpuArray<T>, index: u32, change: impl FnOnce(&mut T)) {
    if let Some(value) = map.get_ptr_mut(index) {
        // SAFETY: the value belongs to this CPU, and the reference ends with the call.
        change(unsafe { &mut *value });
    }
}

/// Changes this CPU's transmit counters. False if the pair has none.
#[inline(always)]
pub fn update_transmits(pair: u32, change: impl FnOnce(&mut Bulks)) -> bool {
    // SAFETY: as in `update`.
    TRANSMITS.get_ptr_mut(pair).map(|value| change(unsafe { &mut *value })).is_some()
}

#[inline(always)]
pub fn find<T: Copy>(map: &HashMap<u32, T>, key: u32) -> Option<T> {
    // SAFETY: a removed value stays readable until the program ends.
    map.get_ptr(key).map(|value| unsafe { *value })
}

/// A [`Bucket`] as the CPUs share it.
#[repr(C)]
pub struct SharedBucket {
    pub owner: Shared,
    pub full_at: Shared,
}

#[inline(always)]
pub fn bucket_line(index: u32) -> Option<&'static [SharedBucket; MAX_LIMITS]> {
    const { assert!(size_of::<SharedBucket>() == size_of::<Bucket>()) };
    // SAFETY: the layouts agree, the map outlives the program, and all access is atomic.
    BUCKETS.get_ptr(index).map(|line| unsafe { &*line.cast() })
}

/// The sets' trie, which the daemon edits while packets read it.
pub struct SetCells;

impl Cells for SetCells {
    #[inline(always)]
    fn entry(&self, word: u32) -> Entry {
        let Some(cell) = SETS.get_ptr(word / CELL_WORDS) else { return Entry::leaf(0) };
        // SAFETY: the word is inside the cell. It is read once, so it is the old value or the new.
        unsafe { cell.cast::<Entry>().add((word % CELL_WORDS) as usize).read_volatile() }
    }

    #[inline(always)]
    fn path(&self, cell: u32) -> Option<Path> {
        // SAFETY: a path fills its cell, and only its `inside` word changes once it is published.
        SETS.get_ptr(cell).map(|cell| unsafe { cell.cast::<Path>().read() })
    }
}
