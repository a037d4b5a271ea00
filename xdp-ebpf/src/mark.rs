//! Carries a rule's mark from XDP, where there is no skb yet, to TC, where there is.

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;

use crate::sys::frame::{Frame, metadata};
use crate::sys::maps::{EVENTS, Values};
use crate::sys::slot::member;

/// Tells our metadata from that of a program on another device.
const SIGNATURE: u64 = 0x7864_7064;

#[inline(always)]
pub fn attach(frame: &mut Frame, mark: u64, interface_slot: u32) {
    if !frame.set_metadata(SIGNATURE << 32 | mark)
        && let Some(events) = EVENTS.slot(interface_slot)
    {
        member!(events, mark_failures).count(1);
    }
}

/// Always lets the next filter have its turn.
#[classifier]
pub fn xdpd_mark(context: TcContext) -> i32 {
    if let Some(value) = metadata(&context).filter(|value| value >> 32 == SIGNATURE) {
        context.set_mark(value as u32);
    }
    TC_ACT_UNSPEC
}
