//! The XDP program: every packet ends in one outcome, which gives its verdict and its counter.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;
use bytemuck::Zeroable;
use xdpd_abi::ledger::{Outcome, Traffic};
use xdpd_abi::observe::Record;
use xdpd_abi::tables::{Action, Membership};

use crate::classify::{first_match, membership};
use crate::parse::headers::{Ipv4, Ipv6, ether};
use crate::parse::plain::{Link, Plain};
use crate::parse::{Fields, Packet, any};
use crate::sys::calls::leftover;
use crate::sys::frame::{Bytes, Frame};
use crate::sys::maps::{OUTCOMES, RULE_TRAFFIC, update};
use crate::sys::settings::{on, rarely, setting};
use crate::sys::tables::{Tables, record};
use crate::{act, limit, observe};

#[xdp(frags)]
#[inline(always)]
pub fn xdpd(context: XdpContext) -> u32 {
    let mut result = XDP_ABORTED;
    // Finding the counters first lets the wait for them overlap with the work.
    update(
        &OUTCOMES,
        setting!(interface.counters) as u32,
        #[inline(always)]
        |outcomes| {
            let (mut frame, bytes) = Frame::new(&context);
            let (mut room, mut rule) = (core::mem::MaybeUninit::<Packet>::uninit(), 0);
            let packet = leftover(&mut room);
            packet.trail = 0;
            let outcome = parse_and_handle(&mut frame, bytes, packet, &mut rule);
            count(&mut outcomes[outcome as usize], frame);
            if rarely!(interface.observed) {
                observe::report(frame, packet, outcome as u64, rule);
            }
            result = verdict(outcome);
        },
    );
    result
}

/// For an egress device whose driver transmits redirected frames only while it has a program.
#[xdp(frags)]
pub fn xdpd_pass(_: XdpContext) -> u32 {
    XDP_PASS
}

/// Three bits for each outcome, which saves the branches of a `match`.
#[inline(always)]
fn verdict(outcome: Outcome) -> u32 {
    const fn bits(verdict: u32, outcomes: &[Outcome]) -> u64 {
        match outcomes {
            [first, rest @ ..] => (verdict as u64) << (*first as u32 * 3) | bits(verdict, rest),
            [] => 0,
        }
    }
    use Outcome::*;
    const VERDICTS: u64 = bits(XDP_ABORTED, &[Aborted])
        | bits(XDP_PASS, &[Pass, FallbackCpu, FallbackRoute, FallbackXsk])
        | bits(XDP_DROP, &[DropRule, DropBlock, DropDefault, DropLimit])
        | bits(XDP_DROP, &[DropMalformed, DropNoTarget])
        | bits(XDP_TX, &[Tx])
        | bits(XDP_REDIRECT, &[RedirectCpu, RedirectXsk, RedirectRoute, RedirectRouteGeneric])
        | bits(XDP_REDIRECT, &[RedirectForward, RedirectForwardGeneric, RedirectBroadcast]);
    (VERDICTS >> (outcome as u32 * 3)) as u32 & 7
}

#[inline(always)]
fn count(traffic: &mut Traffic, frame: Frame) {
    traffic.packets += 1;
    traffic.bytes += frame.length;
}

/// Each kind of packet has its own copy of what follows, in which its kind is a constant.
#[inline(always)]
fn parse_and_handle(frame: &mut Frame, bytes: Bytes, room: &mut Packet, rule: &mut u64) -> Outcome {
    if let Some(link) = Link::of(bytes) {
        if link.ether_type == ether::IPV4 {
            if let Some(mut packet) = Plain::<Ipv4>::parse(frame, link, room) {
                return handle(*frame, &mut packet, rule);
            }
        } else if link.ether_type == ether::IPV6
            && let Some(mut packet) = Plain::<Ipv6>::parse(frame, link, room)
        {
            return handle(*frame, &mut packet, rule);
        }
    }
    core::hint::cold_path();
    (*frame, *room) = (frame.measured(), Packet::zeroed());
    if any::parse(*frame, room, 0, ether::ETHERNET.into()) == 0 {
        room.note(Record::MALFORMED);
    }
    handle(*frame, room, rule)
}

/// `rule` becomes the offset of the matching rule's action.
#[inline(always)]
fn handle(frame: Frame, packet: &mut impl Fields, rule: &mut u64) -> Outcome {
    if rarely!(interface.observed) {
        packet.copied();
    }
    let (action, if_dropped) = decide(frame, packet, rule);
    let action = match action {
        Some(action) if action.kind != Action::DROP => action,
        _ if packet.is(Packet::NEIGHBOR) && on!(interface.neighbors) => {
            packet.note(Record::SPARED);
            record!(interface.neighbors)
        }
        _ => return if_dropped,
    };
    if on!(uses.redirects) { act::carry_out(frame, packet, action) } else { Outcome::Pass }
}

/// The action, if there is one to take, and what a drop is put down to.
#[inline(always)]
fn decide(
    frame: Frame,
    packet: &mut impl Fields,
    rule: &mut u64,
) -> (Option<&'static Action>, Outcome) {
    let mut source = Membership(0);
    if on!(uses.source_sets) {
        source = membership(packet, packet.src());
        if on!(uses.block) && source.blocked() {
            return (None, Outcome::DropBlock);
        }
    }
    if packet.is_malformed() {
        return (Some(record!(interface.malformed)), Outcome::DropMalformed);
    }
    let Some(offset) = first_match(frame, packet, source) else {
        return (Some(record!(interface.default)), Outcome::DropDefault);
    };
    *rule = offset;

    let action: &Action = Tables::get().at(offset);
    update(&RULE_TRAFFIC, action.slot.into(), |traffic| count(traffic, frame));
    if rarely!(uses.limits)
        && action.limit_count != 0
        && limit::admits(frame, packet.copied(), offset) == 0
    {
        return (None, Outcome::DropLimit);
    }
    (Some(action), Outcome::DropRule)
}
