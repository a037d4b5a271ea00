//! Turns a rate limit into its record: the cost of a packet, and a hash that identifies the limit.

use xdpd_abi::ledger::TICKS_PER_NANOSECOND;
use xdpd_abi::tables as abi;
use xdpd_policy::{Per, Rate, Rule};

use crate::actions::buckets::key_of;

/// Builds the record for `rule.limits[position]`.
pub fn limit_record(rule: &Rule, position: usize) -> abi::Limit {
    let limit = &rule.limits[position];
    let (units, seconds) = limit.rate.units_per_seconds();
    let ticks = u128::from(seconds * 1_000_000_000 * TICKS_PER_NANOSECOND);
    // Rounding the cost up keeps the rate from ever being exceeded.
    let cost = |shift: u32| (ticks << shift).div_ceil(units.into());
    let burst = u128::from(limit.burst());
    let (packet_cost, byte_cost, burst_cost) = match limit.rate {
        Rate::Packets { .. } => (cost(0), 0, cost(0) * burst),
        Rate::BitsPerSecond(_) => {
            let shift = abi::Limit::BYTE_COST_SHIFT;
            (0, cost(shift), (cost(shift) * burst) >> shift)
        }
    };
    let (prefix4, prefix6) = limit.prefix_lengths().unwrap_or_default();
    let mask = |length: u32| !u128::MAX.checked_shr(length).unwrap_or(0);
    let (name, rate) = (&rule.name, limit.rate);
    let (per, side) = match limit.per() {
        Per::Rule => (abi::Limit::PER_RULE, ""),
        Per::Source => (abi::Limit::PER_SOURCE, ""),
        Per::Destination => (abi::Limit::PER_DESTINATION, " dst"),
    };
    abi::Limit {
        identity: key_of(&format!("{name} {position} {rate} {burst} {prefix4} {prefix6}{side}")),
        packet_cost: packet_cost as u64,
        byte_cost: byte_cost as u64,
        burst: burst_cost as u64,
        per,
        mask4: (mask(prefix4) >> 64) as u64,
        mask6: [(mask(prefix6) >> 64) as u64, mask(prefix6) as u64],
    }
}
