//! Checked access to frames and maps.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::maps::{HashMap, PerCpuArray, ProgramArray};
use aya_ebpf::programs::XdpContext;
use bytemuck::Pod;

// What xdpd's parser needs.
#[allow(dead_code)]
#[path = "../src/sys/barriers.rs"]
pub mod barriers;
#[path = "../src/sys/buffer.rs"]
pub mod buffer;

#[inline(always)]
fn at<T>(context: &XdpContext, offset: usize) -> Option<*mut T> {
    let start = context.data() + offset;
    (start + size_of::<T>() <= context.data_end()).then_some(start as *mut T)
}

#[inline(always)]
pub fn read<T: Pod>(context: &XdpContext, offset: usize) -> Option<T> {
    // SAFETY: the bytes are inside the frame, and any bytes make a `T`.
    at::<T>(context, offset).map(|place| unsafe { place.read_unaligned() })
}

#[inline(always)]
pub fn write<T: Pod>(context: &XdpContext, offset: usize, value: T) -> Option<()> {
    // SAFETY: the bytes are inside the frame.
    at::<T>(context, offset).map(|place| unsafe { place.write_unaligned(value) })
}

#[inline(always)]
pub fn update<T, R>(map: &PerCpuArray<T>, index: u32, work: impl FnOnce(&mut T) -> R) -> Option<R> {
    // SAFETY: the value is this CPU's, and XDP programs do not interrupt one another.
    map.get_ptr_mut(index).map(|value| work(unsafe { &mut *value }))
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// Returns only if the array is empty.
#[inline(always)]
pub fn tail_call(programs: &ProgramArray, context: &XdpContext) {
    // SAFETY: no caller holds anything that must be dropped.
    unsafe { programs.tail_call(context, 0) }
}

#[inline(always)]
pub fn contains(map: &HashMap<u32, u8>, key: u32) -> bool {
    map.get_ptr(key).is_some()
}
