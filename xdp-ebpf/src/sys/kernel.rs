//! The clock, and the kernel structures that tracepoints point at.
//!
//! Rust emits no CO-RE relocations, so the daemon finds each offset in the running kernel's BTF.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::programs::BtfTracePointContext;

use super::settings::setting;

#[inline(always)]
pub fn monotonic_nanoseconds() -> u64 {
    // SAFETY: the helper has no arguments and no conditions.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
fn member<T: Copy>(object: *const u8, offset: u64) -> T {
    // SAFETY: the verifier checks the offset and size against BTF, and makes a bad pointer read 0.
    unsafe { object.wrapping_add(offset as usize).cast::<T>().read_volatile() }
}

/// The index of the `net_device` in an argument, if it is in the daemon's network namespace.
#[inline(always)]
pub fn local_device_index(context: &BtfTracePointContext, argument: usize) -> Option<u32> {
    let device: *const u8 = context.arg(argument);
    let net: *const u8 = member(device, setting!(trace.device_net));
    let inode: u32 = member(net, setting!(trace.net_inode));
    (inode == setting!(trace.netns_inode) as u32)
        .then(|| member(device, setting!(trace.device_index)))
}

/// The id of the `bpf_prog` in an argument.
#[inline(always)]
pub fn program_id(context: &BtfTracePointContext, argument: usize) -> u32 {
    let aux: *const u8 = member(context.arg(argument), setting!(trace.program_aux));
    member(aux, setting!(trace.aux_id))
}
