//! Answers an operator's questions about the datapath. Nothing here changes the policy.

pub mod capture;
pub mod explain;
pub mod frames;
pub mod profile;

use std::collections::HashMap;

use xdpd_abi::observe::Record;
use xdpd_lists::{Family, Prefix};

use crate::compile::Placement;

/// A record's source or destination. `None` if the frame is not IP.
fn address(record: &Record, [high, low]: [u64; 2]) -> Option<Prefix> {
    let family = match record.version {
        4 => Family::V4,
        6 => Family::V6,
        _ => return None,
    };
    Some(Prefix::from_bits(family, u128::from(high) << 64 | u128::from(low), u8::MAX))
}

/// Each rule's position in the policy, by the number that a record gives it.
fn rule_positions(placement: &Placement) -> HashMap<u32, usize> {
    placement.rule_slots.iter().map(|slot| slot + 1).zip(0..).collect()
}
