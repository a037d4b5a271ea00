//! What happens to a parsed packet: block, classify, limit, act. Its program then counts it.

use xdpd_abi::context::Packet;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::{Action, ActionKind};

use crate::parse::fields::Fields;
use crate::{account, act, block, classify, limit};

/// Every packet ends in one outcome, which gives its verdict and its counter. Also returns the
/// length with which it came.
#[inline(always)]
pub fn run<'f>(mut packet: impl Fields<'f>) -> (Outcome, u64) {
    let length = packet.frame_length();
    match decide(&mut packet).or_else(|drop| spare_neighbor(&mut packet, drop)) {
        Ok(action) => (act::carry_out(packet, action), length),
        Err(drop) => (drop, length),
    }
}

/// The action to take, or the reason for a drop.
#[inline(always)]
fn decide<'f>(packet: &mut impl Fields<'f>) -> Result<&'static Action, Outcome> {
    let source_sets = block::check_source(packet).ok_or(Outcome::DropBlock)?;
    if packet.is(Packet::MALFORMED) {
        return unless_drop(&packet.interface().malformed, Outcome::DropMalformed);
    }
    let Some(rule) = classify::first_match(packet, source_sets) else {
        return unless_drop(&packet.interface().default, Outcome::DropDefault);
    };
    let action: &Action = packet.bank().at(rule);
    account::rule(packet, action);
    if !limit::admits(packet, action, rule) {
        return Err(Outcome::DropLimit);
    }
    unless_drop(action, Outcome::DropRule)
}

#[inline(always)]
fn unless_drop(action: &'static Action, drop: Outcome) -> Result<&'static Action, Outcome> {
    if action.is(ActionKind::Drop) { Err(drop) } else { Ok(action) }
}

/// Without ARP and neighbour discovery, the host would fall off the network.
#[inline(always)]
fn spare_neighbor<'f>(
    packet: &mut impl Fields<'f>,
    drop: Outcome,
) -> Result<&'static Action, Outcome> {
    if !packet.is(Packet::NEIGHBOR) {
        return Err(drop);
    }
    let action = unless_drop(packet.bank().at(packet.interface().neighbors), drop)?;
    if let Some(trace) = packet.trace() {
        trace.spared = 1;
    }
    Ok(action)
}
