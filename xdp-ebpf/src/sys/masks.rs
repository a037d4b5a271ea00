//! Branchless arithmetic with masks of all ones or all zeros, since BPF has no conditional move. A
//! branch on a packet's contents is often mispredicted, and doubles the verifier's work.

use super::barriers::hide_from_compiler;

#[inline(always)]
pub fn mask_if_negative(mut value: u64) -> u64 {
    // SAFETY: it changes only its output. (The compiler would turn a plain shift into a branch.)
    unsafe { core::arch::asm!("{} s>>= 63", inout(reg) value, options(nomem, nostack)) };
    value
}

#[inline(always)]
pub fn mask_if_zero(value: u64) -> u64 {
    !mask_if_negative(hide_from_compiler(value.wrapping_neg()) | value)
}

/// Both numbers must be below 2^63.
#[inline(always)]
pub fn branchless_min(one: u64, other: u64) -> u64 {
    let difference = other.wrapping_sub(one);
    one.wrapping_add(difference & mask_if_negative(difference))
}
