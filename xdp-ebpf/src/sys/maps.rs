//! The maps. The daemon creates each one at its real size and hands it to the loader.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::XDP_REDIRECT;
use aya_ebpf::bindings::{BPF_F_BROADCAST, BPF_F_EXCLUDE_INGRESS, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{
    bpf_map_lookup_elem, bpf_redirect_map, bpf_ringbuf_output, bpf_ringbuf_reserve,
    bpf_ringbuf_submit, bpf_xdp_load_bytes,
};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{
    Array, CpuMap, DevMap, DevMapHash, HashMap, LpmTrie, PerCpuArray, PerCpuHashMap, RingBuf,
    XskMap,
};
use aya_ebpf::programs::TcContext;
use bytemuck::Pod;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::flows::Line;
use xdpd_abi::inspection::{Event, Shared, Throttle};
use xdpd_abi::ledger::{
    BucketLine, Bulks, Congestion, DeviceRole, Events, Marks, NextHops, Offers, Outcomes,
    ProgramOwner, RouteSummary, Steering, Thread, Traffic,
};
use xdpd_abi::observe::{MAX_SNAP_LENGTH, Record, Scratch, Tap};
use xdpd_abi::queues::Queue;
use xdpd_abi::return_paths::{ROUTE_KEY_BYTES, RouteKey, StoredPath};
use xdpd_abi::sampling::{SAMPLED_BYTES, Sampled};
use xdpd_abi::trie::{CELL_WORDS, Cell, Cells, Entry, Path};

use super::barriers::hide_from_compiler;
use super::frame::Frame;
use super::jumps::unlikely;
use super::slot::Slot;

#[map]
static SETS: Array<Cell> = Array::with_max_entries(1, 0);

#[map]
pub static CPUS: CpuMap = CpuMap::with_max_entries(1, 0);
#[map]
pub static DEVICES: DevMap = DevMap::with_max_entries(1, 0);
/// By `route_key`.
#[map]
pub static ROUTES: DevMapHash = DevMapHash::with_max_entries(1, 0);
#[map]
pub static NEXT_HOPS: Array<NextHops> = Array::with_max_entries(1, 0);
#[map]
pub static ROUTE_SUMMARY: Array<RouteSummary> = Array::with_max_entries(1, 0);
#[map]
pub static SOCKETS: XskMap = XskMap::with_max_entries(1, 0);
/// Where a policy broadcasts, the daemon supplies an array of devmaps in its place.
#[map]
static BROADCASTS: Array<u32> = Array::with_max_entries(1, 0);
#[map]
pub static STEERING: Array<Steering> = Array::with_max_entries(1, 0);
#[map]
pub static TURNS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static BUCKETS: Array<BucketLine> = Array::with_max_entries(1, 0);

#[map]
pub static OUTCOMES: PerCpuArray<Outcomes> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static RULE_TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static RULE_LIMITED: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static EVENTS: PerCpuArray<Events> = PerCpuArray::with_max_entries(1, 0);
#[map]
static SHARED_EVENTS: Array<Events> = Array::with_max_entries(1, 0);
#[map]
pub static MARKS: PerCpuArray<Marks> = PerCpuArray::with_max_entries(1, 0);
/// By destination CPU.
#[map]
pub static OFFERS: PerCpuArray<Offers> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static CONGESTION: PerCpuArray<Congestion> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static QUEUES: Array<Queue> = Array::with_max_entries(1, 0);
/// By the pool's slot.
#[map]
pub static SPILLS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static THREADS: PerCpuArray<Thread> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static TRANSMITS: PerCpuHashMap<u32, Bulks> = PerCpuHashMap::with_max_entries(1, 0);
#[map]
pub static OWNERS: HashMap<u32, ProgramOwner> = HashMap::with_max_entries(1, 0);
#[map]
pub static ROLES: HashMap<u32, DeviceRole> = HashMap::with_max_entries(1, 0);

/// Only one program has it, so the loader makes it at this size: two devices' indexes, a jiffy, and
/// their pair of slots as of then.
#[map]
pub static RECENT_PAIRS: PerCpuArray<[u64; 3]> =
    PerCpuArray::with_max_entries(RECENT_PAIR_COUNT, 0);
pub const RECENT_PAIR_COUNT: u32 = 16;

#[map]
pub static FLOWS: Array<Line> = Array::with_max_entries(1, 0);
/// Each word is the `Sequences` of one entry in `FLOWS`.
#[map]
pub static SEQUENCES: Array<u64> = Array::with_max_entries(1, 0);
#[map]
pub static RETURN_PATHS: Array<StoredPath> = Array::with_max_entries(1, 0);
#[map]
static ROUTE_CLASSES: LpmTrie<[u8; ROUTE_KEY_BYTES], u64> = LpmTrie::with_max_entries(1, 0);
#[map]
static LEAVING: PerCpuArray<Packet> = PerCpuArray::with_max_entries(1, 0);
/// By the rule's slot.
#[map]
pub static THROTTLES: Array<Throttle> = Array::with_max_entries(1, 0);
#[map]
pub static SHARED: Array<Shared> = Array::with_max_entries(1, 0);
#[map]
static REPORTS: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
pub static TAPS: Array<Tap> = Array::with_max_entries(1, 0);
#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
pub static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

#[map]
static SAMPLES: RingBuf = RingBuf::with_byte_size(4096, 0);

/// A map whose values a program can reach. A per-CPU one gives this CPU's.
pub trait Values<T> {
    /// A key that lies in a map saves the copy on the stack.
    fn slot_by(&'static self, key: &u32) -> Option<Slot<T>>;

    #[inline(always)]
    fn slot(&'static self, key: u32) -> Option<Slot<T>> {
        self.slot_by(&key)
    }
}

macro_rules! values {
    ($($map:ty),+) => {$(
        impl<T: Pod> Values<T> for $map {
            #[inline(always)]
            fn slot_by(&'static self, key: &u32) -> Option<Slot<T>> {
                let map = core::ptr::from_ref(self).cast_mut().cast();
                // SAFETY: a map's address stands for the map. Its value, even if removed, lasts
                // until the program ends.
                unsafe {
                    let value = bpf_map_lookup_elem(map, core::ptr::from_ref(key).cast());
                    (!value.is_null()).then(|| Slot::new(value.cast()))
                }
            }
        }
    )+};
}

values!(Array<T>, PerCpuArray<T>, HashMap<u32, T>, PerCpuHashMap<u32, T>);

/// An interface's events. They are large, so only the first slots have a copy for each CPU.
#[inline(always)]
pub fn events(slot: u32) -> Option<Slot<Events>> {
    EVENTS.slot(slot).or_else(|| SHARED_EVENTS.slot(slot))
}

/// The value of the longest prefix that matches.
#[inline(always)]
pub fn find_route_class(key: &RouteKey) -> Option<u64> {
    let map = core::ptr::from_ref(&ROUTE_CLASSES).cast_mut().cast();
    // SAFETY: a map's address stands for the map, and a `RouteKey` has the size of its keys. The trie
    // frees a value only after the program has ended, and keeps it 4 bytes aligned at least.
    unsafe {
        let value = bpf_map_lookup_elem(map, core::ptr::from_ref(key).cast());
        (!value.is_null()).then(|| value.cast::<u64>().read_unaligned())
    }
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
    let verdict = unsafe { bpf_redirect_map(map, key.into(), 0) };
    !unlikely!(verdict as u64, "!=", const XDP_REDIRECT)
}

/// Redirects to every device of one of the broadcast maps, but the ingress.
#[inline(always)]
pub fn broadcast(index: u32) -> bool {
    let flags = (BPF_F_BROADCAST | BPF_F_EXCLUDE_INGRESS).into();
    // SAFETY: a lookup in an array of maps gives a map, which the verifier confirms.
    let redirect = |map: *mut u32| unsafe { bpf_redirect_map(map.cast(), 0, flags) };
    BROADCASTS.get_ptr_mut(index).is_some_and(|map| redirect(map) == XDP_REDIRECT.into())
}

/// Sends the scratch's record and the frame's first bytes. False if the ring is full.
#[inline(always)]
pub fn send_record(scratch: Slot<Scratch>, frame: &Frame, bytes: u64) -> bool {
    const { assert!(offset_of!(Scratch, frame) == offset_of!(Scratch, record) + size_of::<Record>()) };
    // Written so that the verifier sees a length from 1 to the limit.
    let length = hide_from_compiler(bytes).wrapping_sub(1) % MAX_SNAP_LENGTH as u64 + 1;
    let (scratch, ring) = (scratch.as_ptr(), core::ptr::from_ref(&RECORDS).cast_mut().cast());
    // SAFETY: the first helper writes, and the second reads, no further than the scratch's end.
    unsafe {
        let (record, copy) = (&raw mut (*scratch).record, &raw mut (*scratch).frame);
        bpf_xdp_load_bytes(frame.as_ptr(), 0, copy.cast(), length as u32) == 0
            && bpf_ringbuf_output(ring, record.cast(), size_of::<Record>() as u64 + length, 0) == 0
    }
}

/// It is lost if the ring is full, as it gets while the daemon is down.
#[inline(always)]
pub fn send_event(event: impl FnOnce() -> Event) {
    let ring = core::ptr::from_ref(&REPORTS).cast_mut().cast();
    // SAFETY: what is reserved is aligned, holds an event, and is submitted once.
    unsafe {
        let place = bpf_ringbuf_reserve(ring, size_of::<Event>() as u64, 0);
        if !place.is_null() {
            place.cast::<Event>().write(event());
            bpf_ringbuf_submit(place, 0);
        }
    }
}

/// False if the ring is full. The daemon comes for samples by its own clock, so this wakes nobody.
#[inline(always)]
pub fn send_sample(
    frame: &Frame,
    context: &Context,
    weight: u32,
    [is_served, ends_handshake]: [bool; 2],
) -> bool {
    let ring = core::ptr::from_ref(&SAMPLES).cast_mut().cast();
    // SAFETY: what is reserved is aligned, holds a sample, is this program's alone, and is submitted
    // once. Any bytes make a sample.
    unsafe {
        let place = bpf_ringbuf_reserve(ring, size_of::<Sampled>() as u64, 0);
        let Some(sample) = place.cast::<Sampled>().as_mut() else { return false };
        (sample.packet, sample.trace) = (context.packet, context.trace);
        (sample.weight, sample.is_served) = (weight, is_served.into());
        sample.ends_handshake = ends_handshake.into();
        frame.copy_into(0, &mut sample.frame, frame.measure().min(SAMPLED_BYTES as u64));
        bpf_ringbuf_submit(place, BPF_RB_NO_WAKEUP.into());
    }
    true
}

/// Lends the egress program this CPU's room for a packet. On the stack, the verifier would tell paths
/// apart by its contents.
#[inline(always)]
pub fn with_leaving_packet(_: &TcContext, work: impl FnOnce(&mut Packet)) {
    if let Some(packet) = LEAVING.get_ptr_mut(0) {
        // SAFETY: TC programs do not interrupt each other on a CPU, since the daemon attaches to no
        // kernel where they can. Only one place calls this.
        work(unsafe { &mut *packet });
    }
}

/// The sets' trie, which the daemon edits while packets read it.
pub struct SetCells;

impl Cells for SetCells {
    #[inline(always)]
    fn entry(&self, word: u32) -> Entry {
        let Some(cell) = SETS.slot(word / CELL_WORDS) else { return Entry::leaf(0) };
        // It is read once, so it is the old value or the new.
        Entry(cell.wrapping(word as usize).load())
    }

    #[inline(always)]
    fn path(&self, cell: u32) -> Option<Path> {
        // SAFETY: a path fills its cell, and only its `inside` word changes once it is published.
        SETS.get_ptr(cell).map(|cell| unsafe { cell.cast::<Path>().read() })
    }

    #[inline(always)]
    fn words(&self, cell: u32) -> Option<impl Fn(u64) -> u32> {
        SETS.slot(cell).map(|cell| move |at| cell.wrapping(at as usize).load())
    }

    #[inline(always)]
    fn hide(value: u64) -> u64 {
        hide_from_compiler(value)
    }
}
