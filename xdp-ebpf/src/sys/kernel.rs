//! The clock, the routes, the IPsec policies, and the structures that tracepoints point at.
//!
//! Rust emits no CO-RE relocations, so the daemon finds each offset in the running kernel's BTF.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup as Lookup,
};
use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use aya_ebpf::helpers::{
    bpf_fib_lookup, bpf_get_prandom_u32, bpf_get_smp_processor_id, bpf_jiffies64,
    bpf_ktime_get_coarse_ns, bpf_ktime_get_ns,
};
use aya_ebpf::programs::BtfTracePointContext;
use bytemuck::{Pod, Zeroable};

use super::buffer::OnStack;
use super::frame::Frame;
use super::settings::{on, setting};

#[inline(always)]
pub fn monotonic_nanoseconds() -> u64 {
    // SAFETY: the helper has no arguments and no conditions.
    unsafe { bpf_ktime_get_ns() }
}

/// The monotonic clock as of the last timer tick, which is cheaper to read.
#[inline(always)]
pub fn coarse_nanoseconds() -> u64 {
    // SAFETY: the helper has no arguments and no conditions.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// Counts the kernel's timer ticks, of 1 to 10 ms. The verifier turns the call into one load.
#[inline(always)]
pub fn jiffies() -> u64 {
    // SAFETY: the helper has no arguments and no conditions.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper has no arguments and no conditions.
    unsafe { bpf_get_smp_processor_id() }
}

/// Fast, but not cryptographically secure.
#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper has no arguments and no conditions.
    unsafe { bpf_get_prandom_u32() }
}

pub const AF_INET: u8 = 2;
pub const AF_INET6: u8 = 10;

/// The kernel's `bpf_fib_lookup`, without its unions. Addresses and ports are in network order.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteQuery {
    pub family: u8,
    pub proto: u8,
    pub sport: u16,
    pub dport: u16,
    pub length: u16,
    /// The ingress ifindex. The lookup replaces it with the egress ifindex.
    pub device: u32,
    pub class: u32,
    pub src: [u64; 2],
    pub dst: [u64; 2],
    pub vlan: u32,
    /// The lookup's result: the source MAC address, and then the destination.
    pub macs: [u32; 3],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// A unicast route whose MTU fits the packet, with a device and a resolved neighbour.
    Complete,
    /// Like `Complete`, but the neighbour's MAC address is not known.
    Unresolved,
    /// No route, a local one, or one that needs more than a new link header, such as a tunnel.
    Other,
}

#[inline(always)]
pub fn find_route(frame: &Frame, query: &mut RouteQuery) -> Route {
    const SIZE: usize = size_of::<RouteQuery>();
    const { assert!(SIZE == size_of::<Lookup>()) };
    // SAFETY: the layouts agree, and the context is the program's.
    let result = unsafe {
        bpf_fib_lookup(frame.as_ptr().cast(), core::ptr::from_mut(query).cast(), SIZE as i32, 0)
    };
    match result as u32 {
        BPF_FIB_LKUP_RET_SUCCESS => Route::Complete,
        BPF_FIB_LKUP_RET_NO_NEIGH => Route::Unresolved,
        _ => Route::Other,
    }
}

/// Whether no IPsec policy can apply to a forwarded packet. This reads the kernel's own counts each
/// time, so it is right as soon as a policy is added, and while the daemon is down.
#[inline(always)]
pub fn is_free_of_ipsec(frame: &Frame) -> bool {
    const BLOCK: u8 = 1;
    let read = || {
        let queue = probe(frame.as_ptr() as u64, setting!(ipsec.buffer_queue))?;
        let net = probe(probe(queue, setting!(ipsec.queue_device))?, setting!(ipsec.device_net))?;
        // Both arrays are indexed by direction: in, out and forward.
        let [_, out, forward]: [u32; 3] = probe(net, setting!(ipsec.net_counts))?;
        let [_, out_default, forward_default]: [u8; 3] = probe(net, setting!(ipsec.net_defaults))?;
        Some(out | forward == 0 && out_default != BLOCK && forward_default != BLOCK)
    };
    on!(ipsec.is_absent) || on!(ipsec.net_counts) && read() == Some(true)
}

/// Reads a field of a kernel structure through a pointer that has no type for the verifier.
#[inline(always)]
pub(super) fn probe<T: Pod>(object: u64, offset: u64) -> Option<T> {
    let mut value = MaybeUninit::<OnStack<T>>::uninit();
    // SAFETY: the helper survives any address, fills all of `value`, and any bytes make a `T`.
    unsafe {
        let (to, from) = (value.as_mut_ptr().cast(), object.wrapping_add(offset) as *const _);
        (bpf_probe_read_kernel(to, size_of::<T>() as u32, from) == 0).then(|| value.assume_init().0)
    }
}

#[inline(always)]
fn kernel_field<T: Copy>(object: *const u8, offset: u64) -> T {
    // SAFETY: the verifier checks the offset and size against BTF, and makes a bad pointer read 0.
    unsafe { object.wrapping_add(offset as usize).cast::<T>().read_volatile() }
}

/// The index of the `net_device` in an argument, if it is in the daemon's network namespace.
#[inline(always)]
pub fn local_device_index(context: &BtfTracePointContext, argument: usize) -> Option<u32> {
    let device: *const u8 = context.arg(argument);
    let net: *const u8 = kernel_field(device, setting!(trace.device_net));
    let inode: u32 = kernel_field(net, setting!(trace.net_inode));
    (inode == setting!(trace.netns_inode) as u32)
        .then(|| kernel_field(device, setting!(trace.device_index)))
}

/// The id of the `bpf_prog` in an argument.
#[inline(always)]
pub fn program_id(context: &BtfTracePointContext, argument: usize) -> u32 {
    let aux: *const u8 = kernel_field(context.arg(argument), setting!(trace.program_aux));
    kernel_field(aux, setting!(trace.aux_id))
}
