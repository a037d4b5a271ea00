//! Declares the maps of [`xdpd_abi::maps`], and gives safe access to them.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::XDP_REDIRECT;
use aya_ebpf::bindings::{BPF_F_BROADCAST, BPF_F_EXCLUDE_INGRESS, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{
    bpf_map_lookup_elem, bpf_redirect_map, bpf_ringbuf_output, bpf_ringbuf_reserve,
    bpf_ringbuf_submit, bpf_tail_call, bpf_xdp_load_bytes,
};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{
    Array, CpuMap, DevMap, DevMapHash, HashMap, LpmTrie, PerCpuArray, PerCpuHashMap, ProgramArray,
    RingBuf, XskMap,
};
use bytemuck::Pod;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::Event;
use xdpd_abi::ledger::Events;
use xdpd_abi::maps::{self as table, Home, Spec, value};
use xdpd_abi::observe::{MAX_SNAP_LENGTH, Record, Scratch};
use xdpd_abi::return_paths::{ROUTE_KEY_BYTES, RouteKey};
use xdpd_abi::sampling::{SAMPLED_BYTES, Sampled};
use xdpd_abi::trie::{CELL_WORDS, Cells, Entry, Path};

use super::barriers::hide_from_compiler;
use super::frame::Frame;
use super::jumps::unlikely;
use super::slot::Slot;

/// Declares one row of the table. The daemon supplies all maps but scratch ones, with real sizes.
macro_rules! declare {
    (daemon $name:ident $kind:ident) => {};
    (public $name:ident $kind:ident) => { declare!(@ pub, $name, $kind); };
    (private $name:ident $kind:ident) => { declare!(@ , $name, $kind); };
    (@ $vis:vis, $name:ident, RingBuf) => {
        #[map]
        $vis static $name: RingBuf = RingBuf::with_byte_size(4096, 0);
    };
    (@ $vis:vis, $name:ident, $kind:ident) => {
        #[map]
        $vis static $name: map_type!($kind, value::$name) =
            <map_type!($kind, value::$name)>::with_max_entries(declared_entries(table::$name), 0);
    };
}

/// Aya's type for a kind of map. Aya has no array of maps, but a plain array looks the same.
macro_rules! map_type {
    (Array, $value:ty) => { Array<$value> };
    (ArrayOfMaps, $value:ty) => { Array<$value> };
    (PerCpuArray, $value:ty) => { PerCpuArray<$value> };
    (HashMap, $value:ty) => { HashMap<u32, $value> };
    (PerCpuHashMap, $value:ty) => { PerCpuHashMap<u32, $value> };
    (LpmTrie, $value:ty) => { LpmTrie<[u8; ROUTE_KEY_BYTES], $value> };
    ($untyped:ident, $value:ty) => { $untyped };
}

const fn declared_entries<V>(spec: Spec<V>) -> u32 {
    if matches!(spec.home, Home::Scratch) { spec.entries } else { 1 }
}

xdpd_abi::for_each_map!(declare);

/// A map whose values a program can look up. A per-CPU map gives this CPU's value.
pub trait Values<T> {
    /// Takes the key by reference, so a key that is already in a map is not copied to the stack.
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
                // SAFETY: the loader turns the static's address into the map. A value stays valid
                // until the program ends, even if it is deleted.
                unsafe {
                    let value = bpf_map_lookup_elem(map, core::ptr::from_ref(key).cast());
                    (!value.is_null()).then(|| Slot::new(value.cast()))
                }
            }
        }
    )+};
}

values!(Array<T>, PerCpuArray<T>, HashMap<u32, T>, PerCpuHashMap<u32, T>);

/// An interface's event counters. They are large, so only the first slots are per CPU.
#[inline(always)]
pub fn events(slot: u32) -> Option<Slot<Events>> {
    EVENTS.slot(slot).or_else(|| SHARED_EVENTS.slot(slot))
}

/// The value of the longest prefix that matches.
#[inline(always)]
pub fn find_route_class(key: &RouteKey) -> Option<u64> {
    let map = core::ptr::from_ref(&ROUTE_CLASSES).cast_mut().cast();
    // SAFETY: the loader turns the static's address into the map, whose keys are `RouteKey`s. The
    // trie frees a value only after the program has ended, and aligns it to at least 4 bytes.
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

/// Returns false if the map has no such key. Aya's own `redirect` takes four more instructions.
#[inline(always)]
pub fn redirect(map: &'static impl Targets, key: u32) -> bool {
    let map = core::ptr::from_ref(map).cast_mut().cast();
    // SAFETY: the loader turns the static's address into the map, which the verifier confirms.
    let verdict = unsafe { bpf_redirect_map(map, key.into(), 0) };
    !unlikely!(verdict as u64, "!=", const XDP_REDIRECT)
}

/// Redirects to every device in one of the broadcast maps, except the ingress device.
#[inline(always)]
pub fn broadcast(index: u32) -> bool {
    let flags = (BPF_F_BROADCAST | BPF_F_EXCLUDE_INGRESS).into();
    // SAFETY: a lookup in an array of maps gives a map, which the verifier confirms.
    let redirect = |map: *mut u32| unsafe { bpf_redirect_map(map.cast(), 0, flags) };
    BROADCASTS.get_ptr_mut(index).is_some_and(|map| redirect(map) == XDP_REDIRECT.into())
}

/// Sends the record in `scratch` and the frame's first bytes. False if the ring is full.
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

/// The event is lost if the ring is full, which happens while the daemon is down.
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

/// Returns false if the ring is full. The daemon polls for samples, so this sends no wakeup.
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
        frame.copy_into(0, &mut sample.frame, frame.total_length().min(SAMPLED_BYTES as u64));
        bpf_ringbuf_submit(place, BPF_RB_NO_WAKEUP.into());
    }
    true
}

/// This CPU's buffer for the egress program's parsed packet. If that were on the stack, the
/// verifier would track its contents and prune fewer paths.
///
/// # Safety
/// A TC program calls this at most once. TC programs do not interrupt each other on a CPU, so the
/// reference is then the only one. The daemon refuses the real-time kernels where they can.
#[inline(always)]
pub unsafe fn leaving_packet<'a>() -> Option<&'a mut Packet> {
    // SAFETY: passed on to the caller. The map is private, and any bytes make a packet.
    LEAVING.get_ptr_mut(0).map(|packet| unsafe { &mut *packet })
}

/// Jumps to the program at a slot, which has its own verifier budget and stack. Returns only if the
/// slot is empty. A constant slot makes it a direct jump. The unused context argument makes the
/// compiler finish its stores to the context first.
#[inline(always)]
pub fn tail_call(frame: &mut Frame, _: &mut Context, slot: u64) {
    let programs = core::ptr::from_ref(&PROGRAMS).cast_mut().cast();
    // SAFETY: the loader turns the address into the map. No caller holds anything to be dropped.
    unsafe { bpf_tail_call(frame.as_ptr().cast(), programs, slot as u32) };
}

/// The sets' trie, which the daemon edits while packets read it.
pub struct SetCells;

impl Cells for SetCells {
    #[inline(always)]
    fn entry(&self, word: u32) -> Entry {
        let Some(cell) = SETS.slot(word / CELL_WORDS) else { return Entry::leaf(0) };
        // One load, so that a concurrent edit gives the old entry or the new one.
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
