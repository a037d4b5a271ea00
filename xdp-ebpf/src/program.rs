//! The XDP program: every packet ends in one outcome, which gives its verdict and its counter.

use aya_ebpf::bindings::xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;
use xdpd_abi::ledger::{Outcome, Traffic};
use xdpd_abi::tables::{Action, Membership};

use crate::classify::{Rows, membership};
use crate::parse::{Address, Packet, Traits};
use crate::sys::frame::Frame;
use crate::sys::maps::{OUTCOMES, RULE_TRAFFIC, update};
use crate::sys::settings::{on, setting};
use crate::sys::tables::Tables;
use crate::{act, limit};

#[xdp(frags)]
pub fn xdpd(context: XdpContext) -> u32 {
    let frame = Frame::new(&context);
    let outcome = Tables::get().map_or(Outcome::Aborted, |tables| handle(tables, frame));
    update(&OUTCOMES, setting!(interface.slot) as u32, |outcomes| {
        count(&mut outcomes[outcome as usize], frame);
    });
    match outcome {
        Outcome::Pass | Outcome::FallbackCpu => XDP_PASS,
        Outcome::DropRule
        | Outcome::DropBlock
        | Outcome::DropDefault
        | Outcome::DropLimit
        | Outcome::DropMalformed
        | Outcome::DropNoTarget => XDP_DROP,
        Outcome::Tx => XDP_TX,
        Outcome::RedirectCpu | Outcome::RedirectForward | Outcome::RedirectForwardGeneric => {
            XDP_REDIRECT
        }
        Outcome::Aborted => XDP_ABORTED,
    }
}

#[inline(always)]
fn count(traffic: &mut Traffic, frame: Frame) {
    traffic.packets += 1;
    traffic.bytes += frame.length;
}

#[inline(always)]
fn handle(tables: Tables, frame: Frame) -> Outcome {
    let mut packet = Packet::empty();
    let (action, if_dropped) = decide(tables, frame, &mut packet);
    let action = match action {
        Some(action) if action.kind != Action::DROP => action,
        _ if on!(interface.neighbors) && packet.traits.any(Traits::NEIGHBOR) => {
            tables.at(setting!(interface.neighbors))
        }
        _ => return if_dropped,
    };
    if on!(uses.redirects) && action.kind != Action::PASS {
        return act::send(tables, frame, &packet, action);
    }
    Outcome::Pass
}

/// The action, if there is one to take, and what a drop is put down to.
#[inline(always)]
fn decide(tables: Tables, frame: Frame, packet: &mut Packet) -> (Option<&'static Action>, Outcome) {
    let well_formed = packet.parse(frame).is_some();
    if !well_formed {
        merge_paths(tables, packet);
        if on!(uses.block) && membership(tables, packet.traits, packet.src).blocked() {
            return (None, Outcome::DropBlock);
        }
        return (Some(tables.at(setting!(interface.malformed))), Outcome::DropMalformed);
    }

    let mut rows = Rows::of_numbers(tables, frame, packet);
    merge_paths(tables, packet);
    let mut source = Membership(0);
    if on!(uses.source_sets) {
        source = membership(tables, packet.traits, packet.src);
        if on!(uses.block) && source.blocked() {
            return (None, Outcome::DropBlock);
        }
    }
    let mut found = 0;
    if on!(rules.words) {
        rows.add_addresses(tables, frame, packet, source);
        found = rows.first_match(tables);
    }
    if found == 0 {
        return (Some(tables.at(setting!(interface.default))), Outcome::DropDefault);
    }

    let rule: &Action = tables.at(tables.blur(found));
    update(&RULE_TRAFFIC, rule.slot.into(), |traffic| count(traffic, frame));
    if on!(uses.limits)
        && rule.limit_count != 0
        && !limit::admits(tables, rule, packet, frame.length)
    {
        return (None, Outcome::DropLimit);
    }
    (Some(rule), Outcome::DropRule)
}

/// Blurs what later steps still read, so that the verifier checks those steps once.
#[inline(always)]
fn merge_paths(tables: Tables, packet: &mut Packet) {
    let blur = |address: Address| Address {
        high: tables.blur(address.high),
        low: tables.blur(address.low),
    };
    packet.traits = Traits(tables.blur(packet.traits.0));
    (packet.src, packet.dst) = (blur(packet.src), blur(packet.dst));
    (packet.sport, packet.dport) = (tables.blur(packet.sport), tables.blur(packet.dport));
}
