//! What happens to a parsed packet: block, classify, limit, act. The caller then counts it.

use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::{Action, ActionKind};

use crate::parse::fields::Fields;
use crate::parse::headers::proto;
use crate::sources::arriving;
use crate::sys::maps::tail_call;
use crate::sys::settings::{on, rarely, setting};
use crate::{account, act, block, classify, limit, state};

/// The action to take, or the reason for a drop.
pub type Decision = Result<&'static Action, Outcome>;

/// Returns the packet's outcome and its original length. For a packet that needs inspection, this
/// tail-calls and does not return.
#[inline(always)]
pub fn run<'f>(mut packet: impl Fields<'f>) -> (Outcome, u64) {
    let length = packet.frame_length();
    if rarely!(uses.sources) && packet.is(Packet::TCP) {
        arriving::note_segment(&mut packet);
    }
    let Some(decision) = decide(&mut packet) else {
        packet.fill_context();
        let (frame, context) = packet.release();
        tail_call(frame, context, setting!(inspect_slot));
        return (Outcome::Aborted, length);
    };
    (carry_out(packet, decision), length)
}

#[inline(always)]
pub fn carry_out<'f>(mut packet: impl Fields<'f>, decision: Decision) -> Outcome {
    // Unpack first: a call may make the compiler spill the unset half, which the verifier refuses.
    let action = match decision.or_else(|drop| exempt_neighbor(&mut packet, drop)) {
        Ok(action) => action,
        Err(drop) => {
            note_first_fragment(&mut packet, false);
            return drop;
        }
    };
    note_first_fragment(&mut packet, true);
    if rarely!(uses.sources) && packet.proto() == proto::UDP.into() {
        let (has_passed, is_trickled) =
            packet.trace().map_or((0, 0), |trace| (trace.has_passed, trace.is_trickled));
        let (frame, context) = packet.context_with_flow();
        state::note_udp(frame, context, has_passed.into(), is_trickled.into());
    }
    act::carry_out(packet, action)
}

#[inline(always)]
fn note_first_fragment<'f>(packet: &mut impl Fields<'f>, is_admitted: bool) {
    if packet.is(Packet::FRAGMENT)
        && rarely!(uses.fields[Field::State as usize])
        && !packet.is(Packet::LATER_FRAGMENT)
    {
        let (frame, context) = packet.context_with_flow();
        state::note_datagram(frame, context, is_admitted.into());
    }
}

/// Returns `None` if the inspection stage has to decide.
#[inline(always)]
fn decide<'f>(packet: &mut impl Fields<'f>) -> Option<Decision> {
    let Some(source_sets) = block::check_source(packet) else {
        return Some(Err(Outcome::DropBlock));
    };
    if packet.is(Packet::MALFORMED) {
        return Some(unless_drop(&packet.interface().malformed, Outcome::DropMalformed));
    }
    let Some(rule) = classify::first_match(packet, source_sets) else {
        let default = &packet.interface().default;
        return is_final(packet, default, 0).then(|| unless_drop(default, Outcome::DropDefault));
    };
    let action: &Action = packet.bank().at(rule);
    if !is_final(packet, action, rule) {
        if on!(uses.sources) && arriving::is_dropped_at_once(packet, action) {
            account::rule(packet, action);
            return Some(Err(Outcome::DropRule));
        }
        return None;
    }
    account::rule(packet, action);
    if limit::refusal(packet, action, rule) != 0 {
        return Some(Err(Outcome::DropLimit));
    }
    Some(unless_drop(action, Outcome::DropRule))
}

/// Whether the action needs no inspection. Otherwise this notes the first rule to inspect.
#[inline(always)]
fn is_final<'f>(packet: &mut impl Fields<'f>, action: &Action, rule: u64) -> bool {
    if rarely!(uses.inspection) && action.is_inspected != 0 {
        packet.context().1.inspection.rule = rule as u32;
        return false;
    }
    true
}

#[inline(always)]
pub fn unless_drop(action: &'static Action, drop: Outcome) -> Decision {
    if action.is(ActionKind::Drop) { Err(drop) } else { Ok(action) }
}

/// Exempts ARP and neighbour discovery from a drop. Without them the host would be unreachable.
#[inline(always)]
fn exempt_neighbor<'f>(packet: &mut impl Fields<'f>, drop: Outcome) -> Decision {
    if !packet.is(Packet::NEIGHBOR) {
        return Err(drop);
    }
    let action = unless_drop(packet.bank().at(packet.interface().neighbors), drop)?;
    if let Some(trace) = packet.trace() {
        trace.spared = 1;
    }
    Ok(action)
}
