//! Carries a rule's mark in the frame's metadata from XDP, where there is no skb yet, to TC.
//!
//! Both the XDP and the TC program count marks, because a driver may silently discard the metadata.

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use xdpd_abi::context::Context;
use xdpd_abi::tables::{Extras, Selector};

use crate::sys::frame::{Frame, device_and_segments, metadata};
use crate::sys::maps::{MARKS, ROLES, Values, events};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::member;
use crate::sys::tables::{Bank, interface};

/// The high half of our metadata, to tell it from another program's. The mark is in the low half.
const SIGNATURE: u64 = 0x7864_7064 << 32;
/// The mark was set in generic mode, after GRO, so a merged skb counts as one packet.
const GENERIC: u64 = 1 << 32;

global_fn! {
    /// `extras` is the offset of the [`Extras`].
    pub fn attach as xdpd_set_mark(frame: &mut Frame, context: &mut Context, extras) {
        if on!(uses.marks) {
            let selector = Selector(context.selector);
            let mode = GENERIC * u64::from(context.arrival.is_generic());
            let mark = Bank::of(selector).at::<Extras>(extras).mark;
            let is_set = frame.set_metadata(SIGNATURE | mode | u64::from(mark));
            count(is_set, interface(selector).slot);
        }
        0
    }
}

#[inline(always)]
fn count(is_set: bool, interface_slot: u32) {
    if is_set {
        if let Some(marks) = MARKS.slot(interface_slot) {
            member!(marks, set).count(1);
        }
    } else if let Some(events) = events(interface_slot) {
        member!(events, mark_failures).fetch_add(1);
    }
}

/// Copies the mark into the skb, and always lets the next filter run.
#[classifier]
pub fn xdpd_mark(context: TcContext) -> i32 {
    let is_ours = |value: &u64| value & !(GENERIC | u64::from(u32::MAX)) == SIGNATURE;
    let Some(value) = metadata(&context).filter(is_ours) else { return TC_ACT_UNSPEC };
    context.set_mark(value as u32);
    let (device, segments) = device_and_segments(&context);
    if let Some(marks) = ROLES.slot(device).and_then(|role| MARKS.slot(role.load().ingress)) {
        let packets = if value & GENERIC == 0 { segments.max(1) } else { 1 };
        member!(marks, delivered).count(packets.into());
    }
    TC_ACT_UNSPEC
}
