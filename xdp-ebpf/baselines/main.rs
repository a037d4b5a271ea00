//! Programs that are not xdpd: baselines for the benchmarks, and foreign programs for the tests.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![allow(unsafe_code)]

mod counting;
mod driver;
mod layout;
mod lookups;
mod parsing;
mod sockets;
mod steering;
mod sys;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::macros::{btf_tracepoint, map, xdp};
use aya_ebpf::maps::{CpuMap, DevMap};
use aya_ebpf::programs::{BtfTracePointContext, XdpContext};

const IPV4: u16 = 0x0800_u16.to_be();
const IPV6: u16 = 0x86DD_u16.to_be();

#[map]
static CPUS: CpuMap = CpuMap::with_max_entries(2, 0);
#[map]
static DEVICES: DevMap = DevMap::with_max_entries(2, 0);

#[xdp]
pub fn pass(_: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp(frags)]
pub fn tx_frags(_: XdpContext) -> u32 {
    XDP_TX
}

#[xdp(frags, map = "cpumap")]
pub fn for_cpumap(_: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp(frags, map = "devmap")]
pub fn for_devmap(_: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp(frags)]
pub fn to_first_cpu(_: XdpContext) -> u32 {
    CPUS.redirect(0, 0).unwrap_or(XDP_DROP)
}

#[xdp]
pub fn to_second_cpu(_: XdpContext) -> u32 {
    CPUS.redirect(1, 0).unwrap_or(XDP_DROP)
}

#[xdp]
pub fn to_first_device(_: XdpContext) -> u32 {
    DEVICES.redirect(0, 0).unwrap_or(XDP_DROP)
}

/// It can be loaded for any tracepoint.
#[btf_tracepoint(function = "xdp_exception")]
pub fn ignore_event(_: BtfTracePointContext) -> i32 {
    0
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
