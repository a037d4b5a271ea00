//! Keeps the compiler from rewriting code into forms that the verifier cannot follow.

#[inline(always)]
pub fn keep(value: u64) {
    // SAFETY: it changes nothing. (An empty `asm!` would make the BTF line info invalid.)
    unsafe { core::arch::asm!("{0} = {0}", in(reg) value, options(nomem, nostack)) };
}

/// Hides a value from the optimiser, so that it keeps the checks that the verifier needs.
#[inline(always)]
pub fn hide_from_compiler(mut value: u64) -> u64 {
    // SAFETY: as in `keep`.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Reads a value from memory again, even if the compiler has a copy in a register.
#[inline(always)]
pub fn reload<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(value) }
}

/// Makes the compiler store all of a value now, even the parts that are overwritten next.
#[inline(always)]
pub fn store_now<T>(value: &mut T) {
    // SAFETY: as in `keep`. The compiler only has to assume that it reads the value.
    unsafe { core::arch::asm!("{0} = {0}", in(reg) core::ptr::from_mut(value), options(nostack)) };
}

/// The range `0..count`, for a loop that the compiler must not unroll.
#[inline(always)]
pub fn not_unrolled(count: u64) -> core::ops::Range<u64> {
    0..hide_from_compiler(count)
}
