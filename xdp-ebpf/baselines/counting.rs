//! A minimal program that counts packets and drops them.

use aya_ebpf::bindings::xdp_action::XDP_DROP;
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::XdpContext;

use crate::sys;

/// Packets and bytes.
#[map]
static COUNTED: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

#[xdp]
pub fn count_and_drop(context: XdpContext) -> u32 {
    let length = (context.data_end() - context.data()) as u64;
    sys::update(&COUNTED, 0, |[packets, bytes]| {
        (*packets, *bytes) = (*packets + 1, *bytes + length)
    });
    XDP_DROP
}
