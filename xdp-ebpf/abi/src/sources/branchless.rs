//! Comparisons that give a number and take no branch. A branch on a table's contents is often
//! mispredicted, and in a loop it multiplies the verifier's work. All numbers are below 2^63.

use super::memory::Memory;

/// One if `one < other`, and otherwise zero.
#[inline(always)]
pub fn is_less<M: Memory>(one: u64, other: u64) -> u64 {
    M::opaque(M::opaque(one.wrapping_sub(other)) >> 63)
}

/// One if the value is zero, and otherwise zero. This one takes any number.
#[inline(always)]
pub fn is_zero<M: Memory>(value: u64) -> u64 {
    M::opaque(M::opaque(!value & M::opaque(value.wrapping_sub(1))) >> 63)
}

#[inline(always)]
pub fn max<M: Memory>(one: u64, other: u64) -> u64 {
    one.wrapping_add(other.wrapping_sub(one).wrapping_mul(is_less::<M>(one, other)))
}
