//! The keyed hash of an address, by which the programs and the daemon both find a limiter's bucket.

use crate::context::Address;

/// Spreads every bit over the high half.
#[inline(always)]
pub fn spread(value: u64) -> u64 {
    (value ^ value >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// Also spreads the high half over the low.
#[inline(always)]
fn mix(value: u64) -> u64 {
    let value = spread(value);
    value ^ value >> 29
}

/// `extra` is whatever tells two users of one address apart.
#[inline(always)]
pub fn of_address(address: Address, extra: u64, [first, second, third]: [u64; 3]) -> u64 {
    let low = (address.low ^ second).wrapping_mul(third | 1).swap_bytes();
    mix(mix(address.high ^ first ^ low ^ extra).wrapping_add(second))
}
