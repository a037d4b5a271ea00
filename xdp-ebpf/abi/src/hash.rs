//! The keyed hash of an address, by which the programs and the daemon both find a limiter's bucket.

use crate::context::Address;

/// Makes the high half of the result depend on every bit of the value.
#[inline(always)]
pub fn spread(value: u64) -> u64 {
    (value ^ value >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// Like [`spread`], but mixes the low half of the result too.
#[inline(always)]
fn mix(value: u64) -> u64 {
    let value = spread(value);
    value ^ value >> 29
}

/// `extra` separates different uses of one address, such as two limits.
#[inline(always)]
pub fn of_address(address: Address, extra: u64, [first, second, third]: [u64; 3]) -> u64 {
    let low = (address.low ^ second).wrapping_mul(third | 1).swap_bytes();
    mix(mix(address.high ^ first ^ low ^ extra).wrapping_add(second))
}
