//! Reads what the programs say of a single packet.

use std::collections::HashMap;

use xdpd_abi::context::Address;
use xdpd_abi::outcomes::{Outcome, Verdict};
use xdpd_compile::Placement;
use xdpd_policy::Mac;
use xdpd_policy::error::{Result, bail, quoted};

/// A bit for the counter of each outcome that has one of these verdicts. None stands for all.
pub fn outcomes_of(actions: &[String]) -> Result<u32> {
    if let Some(unknown) = actions.iter().find(|word| !Verdict::WORDS.contains(&word.as_str())) {
        bail!(Invalid, "{} is not an action; use {}", quoted(unknown), Verdict::WORDS.join(", "));
    }
    let is_wanted = |outcome: &Outcome| {
        actions.is_empty() || actions.iter().any(|word| word == outcome.verdict().word())
    };
    Ok(Outcome::ALL.into_iter().filter(is_wanted).map(|outcome| 1 << outcome.counter()).sum())
}

/// Each rule's position in the policy, by the number that a trace gives it.
pub fn rule_positions(placement: &Placement) -> HashMap<u32, usize> {
    placement.rule_slots.iter().map(|slot| slot + 1).zip(0..).collect()
}

/// What a frame that is not IP has in place of an address.
pub fn mac_address(Address { high, .. }: Address) -> String {
    Mac(std::array::from_fn(|index| high.to_be_bytes()[index])).to_string()
}
