//! Reads what the programs say of a single packet.

use std::collections::HashMap;

use xdpd_abi::context::{Address, Packet};
use xdpd_compile::Placement;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::Mac;

/// The source or destination of a packet with these traits. `None` if the frame is not IP.
pub fn address(traits: u32, Address { high, low }: Address) -> Option<Prefix> {
    let family = match traits & Packet::IP {
        Packet::IPV4 => Family::V4,
        Packet::IPV6 => Family::V6,
        _ => return None,
    };
    Some(Prefix::from_bits(family, u128::from(high) << 64 | u128::from(low), u8::MAX))
}

/// Each rule's position in the policy, by the number that a trace gives it.
pub fn rule_positions(placement: &Placement) -> HashMap<u32, usize> {
    placement.rule_slots.iter().map(|slot| slot + 1).zip(0..).collect()
}

/// What a frame that is not IP has in their place.
pub fn station(Address { high, .. }: Address) -> String {
    Mac(std::array::from_fn(|at| high.to_be_bytes()[at])).to_string()
}
