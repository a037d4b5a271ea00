//! Decodes the records that the programs write about a single packet.

use std::collections::HashMap;

use xdpd_abi::context::Address;
use xdpd_abi::outcomes::{Outcome, Verdict};
use xdpd_compile::Placement;
use xdpd_policy::Mac;
use xdpd_policy::error::{Result, bail, quoted};

/// Returns a bit mask of the outcome counters for these verdicts, or for all if none is given.
pub fn outcomes_of(actions: &[String]) -> Result<u64> {
    if let Some(unknown) = actions.iter().find(|word| !Verdict::WORDS.contains(&word.as_str())) {
        bail!(Invalid, "{} is not an action; use {}", quoted(unknown), Verdict::WORDS.join(", "));
    }
    let is_wanted = |outcome: &Outcome| {
        actions.is_empty() || actions.iter().any(|word| word == outcome.verdict().word())
    };
    Ok(Outcome::ALL.into_iter().filter(is_wanted).map(|outcome| 1 << outcome.counter()).sum())
}

/// Maps the rule number in a trace (the slot plus one) to the rule's position in the policy.
pub fn rule_positions(placement: &Placement) -> HashMap<u32, usize> {
    placement.rule_slots.iter().map(|slot| slot + 1).zip(0..).collect()
}

/// Formats the MAC address that a non-IP frame has in its address field.
pub fn mac_address(Address { high, .. }: Address) -> String {
    Mac(std::array::from_fn(|index| high.to_be_bytes()[index])).to_string()
}
