//! The XDP program: every packet ends in one outcome, which gives its verdict and its counter.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;
use bytemuck::Zeroable;
use xdpd_abi::ledger::{Outcome, Traffic};
use xdpd_abi::observe::Record;
use xdpd_abi::tables::{Action, Membership};

use crate::classify::{first_match, membership};
use crate::parse::headers::ether;
use crate::parse::{Packet, any, common};
use crate::sys::calls::leftover;
use crate::sys::frame::Frame;
use crate::sys::maps::{OUTCOMES, RULE_TRAFFIC, update};
use crate::sys::settings::{on, setting};
use crate::sys::tables::Tables;
use crate::{act, limit, observe};

#[xdp(frags)]
#[inline(always)]
pub fn xdpd(context: XdpContext) -> u32 {
    let mut frame = Frame::new(&context);
    let Some(tables) = Tables::get() else { return XDP_ABORTED };
    let (mut room, mut rule) = (core::mem::MaybeUninit::<Packet>::uninit(), 0);
    let packet = leftover(&mut room);
    (packet.trail, packet.rare) = Default::default();
    parse(tables, &mut frame, packet);
    let outcome = handle(tables, frame, packet, &mut rule);
    if on!(interface.observed) {
        observe::report(frame, packet, outcome as u64, rule);
    }
    update(&OUTCOMES, setting!(interface.slot) as u32, |outcomes| {
        count(&mut outcomes[outcome as usize], frame);
    });
    use Outcome::*;
    match outcome {
        Pass | FallbackCpu | FallbackRoute | FallbackXsk => XDP_PASS,
        DropRule | DropBlock | DropDefault | DropLimit | DropMalformed | DropNoTarget => XDP_DROP,
        Tx => XDP_TX,
        RedirectCpu
        | RedirectForward
        | RedirectForwardGeneric
        | RedirectBroadcast
        | RedirectRoute
        | RedirectRouteGeneric
        | RedirectXsk => XDP_REDIRECT,
        Aborted => XDP_ABORTED,
    }
}

/// For an egress device whose driver transmits redirected frames only while it has a program.
#[xdp(frags)]
pub fn xdpd_pass(_: XdpContext) -> u32 {
    XDP_PASS
}

#[inline(always)]
fn count(traffic: &mut Traffic, frame: Frame) {
    traffic.packets += 1;
    traffic.bytes += frame.length;
}

/// Also settles the frame's length.
#[inline(always)]
fn parse(tables: Tables, frame: &mut Frame, packet: &mut Packet) {
    let end = common::parse(tables, *frame, packet);
    if end.is_some_and(|end| frame.is_filled_by(end)) {
        return;
    }
    core::hint::cold_path();
    *frame = frame.measured();
    if end.is_none_or(|end| end > frame.length) {
        *packet = Packet::zeroed();
        if any::parse(*frame, packet, 0, ether::ETHERNET.into()) == 0 {
            packet.note(Record::MALFORMED);
        }
    }
}

/// `rule` becomes the offset of the matching rule's action.
#[inline(always)]
fn handle(tables: Tables, frame: Frame, packet: &mut Packet, rule: &mut u64) -> Outcome {
    let (action, if_dropped) = decide(tables, frame, packet, rule);
    let action = match action {
        Some(action) if action.kind != Action::DROP => action,
        _ if packet.is(Packet::NEIGHBOR) && on!(interface.neighbors) => {
            packet.note(Record::SPARED);
            tables.at(setting!(interface.neighbors))
        }
        _ => return if_dropped,
    };
    if on!(uses.redirects) { act::carry_out(tables, frame, packet, action) } else { Outcome::Pass }
}

/// The action, if there is one to take, and what a drop is put down to.
#[inline(always)]
fn decide(
    tables: Tables,
    frame: Frame,
    packet: &mut Packet,
    rule: &mut u64,
) -> (Option<&'static Action>, Outcome) {
    let mut source = Membership(0);
    if on!(uses.source_sets) {
        source = membership(tables, packet, packet.src);
        if on!(uses.block) && source.blocked() {
            return (None, Outcome::DropBlock);
        }
    }
    if packet.is_malformed() {
        return (Some(tables.at(setting!(interface.malformed))), Outcome::DropMalformed);
    }
    *rule = first_match(tables, frame, packet, source);
    if *rule == 0 {
        return (Some(tables.at(setting!(interface.default))), Outcome::DropDefault);
    }

    let action: &Action = tables.at(*rule);
    update(&RULE_TRAFFIC, action.slot.into(), |traffic| count(traffic, frame));
    if on!(uses.limits) && action.limit_count != 0 && limit::admits(frame, packet, *rule) == 0 {
        return (None, Outcome::DropLimit);
    }
    (Some(action), Outcome::DropRule)
}
