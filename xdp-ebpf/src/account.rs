//! Counts each packet once under its outcome, and once more under the rule that it matched.

use xdpd_abi::ledger::Traffic;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::tables::{Action, Interface};

use crate::parse::fields::Fields;
use crate::sys::barriers::hide_from_compiler;
use crate::sys::maps::{OUTCOMES, RULE_LIMITED, RULE_TRAFFIC, Values};
use crate::sys::settings::on;
use crate::sys::slot::{Slot, member};

#[inline(always)]
pub fn outcome(interface: &Interface, outcome: Outcome, bytes: u64) {
    let outcomes = OUTCOMES.slot_by(&interface.slot);
    // The compiler knows that a challenge's outcome is in range, but Linux 6.1 has to see the test.
    let counter = match on!(uses.challenges) {
        true => hide_from_compiler(outcome.counter() as u64) as usize,
        false => outcome.counter(),
    };
    count(outcomes.and_then(|outcomes| outcomes.get(counter)), bytes);
}

#[inline(always)]
pub fn rule<'f>(packet: &mut impl Fields<'f>, action: &Action) {
    if let Some(trace) = packet.trace() {
        trace.rule = u32::from(action.slot) + 1;
    }
    count(RULE_TRAFFIC.slot(action.slot.into()), packet.frame_length());
}

#[inline(always)]
pub fn over_limit(action: &Action) {
    if let Some(packets) = RULE_LIMITED.slot(action.slot.into()) {
        packets.count(1);
    }
}

#[inline(always)]
fn count(traffic: Option<Slot<Traffic>>, bytes: u64) {
    if let Some(traffic) = traffic {
        member!(traffic, packets).count(1);
        member!(traffic, bytes).count(bytes);
    }
}
