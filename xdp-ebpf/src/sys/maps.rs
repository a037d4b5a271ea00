//! The maps. The daemon creates each one at its real size and hands it to the loader.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::XDP_REDIRECT;
use aya_ebpf::bindings::{BPF_F_BROADCAST, BPF_F_EXCLUDE_INGRESS};
use aya_ebpf::helpers::{bpf_redirect_map, bpf_ringbuf_output};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{
    Array, CpuMap, DevMap, DevMapHash, HashMap, PerCpuArray, PerCpuHashMap, RingBuf, XskMap,
};
use xdpd_abi::ledger::{
    self, Bucket, BucketLine, Bulks, DeviceRole, Events, Offers, Outcomes, ProgramOwner, Steering,
    Thread, Traffic,
};
use xdpd_abi::observe::{Record, Scratch, Tap};
use xdpd_abi::tables::MAX_LIMITS;
use xdpd_abi::trie::{CELL_WORDS, Cell, Cells, Entry, Path};

use super::atomic::Shared;

#[map]
static SETS: Array<Cell> = Array::with_max_entries(1, 0);

#[map]
pub static CPUS: CpuMap = CpuMap::with_max_entries(1, 0);
#[map]
pub static DEVICES: DevMap = DevMap::with_max_entries(1, 0);
/// By device index.
#[map]
pub static ROUTES: DevMapHash = DevMapHash::with_max_entries(1, 0);
#[map]
pub static SOCKETS: XskMap = XskMap::with_max_entries(1, 0);
/// Where a policy broadcasts, the daemon supplies an array of devmaps in its place.
#[map]
static BROADCASTS: Array<u32> = Array::with_max_entries(1, 0);
#[map]
static STEERING: Array<Steering> = Array::with_max_entries(1, 0);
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
pub static OFFERS: PerCpuArray<Offers> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static THREADS: PerCpuArray<Thread> = PerCpuArray::with_max_entries(1, 0);
#[map]
static TRANSMITS: PerCpuHashMap<u32, Bulks> = PerCpuHashMap::with_max_entries(1, 0);
#[map]
pub static OWNERS: HashMap<u32, ProgramOwner> = HashMap::with_max_entries(1, 0);
#[map]
pub static ROLES: HashMap<u32, DeviceRole> = HashMap::with_max_entries(1, 0);

#[map]
static TAPS: Array<Tap> = Array::with_max_entries(1, 0);
#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
pub static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);
#[map]
static ANSWER: Array<Record> = Array::with_max_entries(1, 0);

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

pub trait Targets {}

impl Targets for CpuMap {}
impl Targets for DevMap {}
impl Targets for DevMapHash {}
impl Targets for XskMap {}

/// False if the map has nothing under the key. Aya's own takes four more instructions.
#[inline(always)]
pub fn redirect(map: &'static impl Targets, key: u32) -> bool {
    let map = core::ptr::from_ref(map).cast_mut().cast();
    // SAFETY: a map's address stands for the map, which the verifier confirms.
    unsafe { bpf_redirect_map(map, key.into(), 0) == XDP_REDIRECT.into() }
}

/// Redirects to every device of one of the broadcast maps, but the ingress.
#[inline(always)]
pub fn broadcast(index: u32) -> bool {
    let flags = (BPF_F_BROADCAST | BPF_F_EXCLUDE_INGRESS).into();
    // SAFETY: a lookup in an array of maps gives a map, which the verifier confirms.
    let redirect = |map: *mut u32| unsafe { bpf_redirect_map(map.cast(), 0, flags) };
    BROADCASTS.get_ptr_mut(index).is_some_and(|map| redirect(map) == XDP_REDIRECT.into())
}

#[inline(always)]
pub fn steering_bucket(slot: u32, bucket: u32) -> Option<&'static Shared> {
    let bucket = super::calls::unknown(bucket.into()) as usize % ledger::BUCKETS;
    // SAFETY: the value starts with that many words, and all access to them is atomic.
    STEERING.get_ptr(slot).map(|steering| unsafe { &*steering.cast::<Shared>().add(bucket) })
}

/// A capture's wishes, and its count of skipped packets.
#[inline(always)]
pub fn tap(index: u32) -> Option<(&'static Tap, &'static Shared)> {
    // SAFETY: the map outlives the program, and the count is touched only atomically.
    TAPS.get_ptr(index).map(|tap| unsafe { (&*tap, &*(&raw const (*tap).skipped).cast()) })
}

/// Sends the record and `length` bytes of the frame. False if the ring is full.
#[inline(always)]
pub fn send_record(scratch: &mut Scratch, length: usize) -> bool {
    let start = offset_of!(Scratch, record);
    let bytes = &mut bytemuck::bytes_of_mut(scratch)[start..offset_of!(Scratch, frame) + length];
    let ring = core::ptr::from_ref(&RECORDS).cast_mut().cast();
    // SAFETY: the helper reads the slice and no more.
    unsafe { bpf_ringbuf_output(ring, bytes.as_mut_ptr().cast(), bytes.len() as u64, 0) == 0 }
}

#[inline(always)]
pub fn answer(fill: impl FnOnce(&mut Record)) {
    if let Some(record) = ANSWER.get_ptr_mut(0) {
        // SAFETY: the map belongs to one program, which runs one test at a time.
        fill(unsafe { &mut *record });
    }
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
