//! A word that several CPUs change. Rust's own atomics have no such operations on this target.

use core::arch::asm;
use core::cell::UnsafeCell;

#[repr(transparent)]
pub struct Shared(UnsafeCell<u64>);

impl Shared {
    #[inline(always)]
    pub fn load(&self) -> u64 {
        // SAFETY: the word is aligned and lives in a map, and BPF loads it in one instruction.
        unsafe { self.0.get().read_volatile() }
    }

    /// Returns the value from before.
    #[inline(always)]
    pub fn fetch_add(&self, mut value: u64) -> u64 {
        // SAFETY: as for `load`, and the instruction is atomic.
        unsafe {
            asm!(
                "{value} = atomic_fetch_add((u64 *)({word} + 0), {value})",
                value = inout(reg) value,
                word = in(reg) self.0.get(),
                options(nostack),
            );
        }
        value
    }

    /// Stores `new` if the word is `expected`. Returns the value from before either way.
    #[inline(always)]
    pub fn compare_and_swap(&self, mut expected: u64, new: u64) -> u64 {
        // SAFETY: as for `fetch_add`.
        unsafe {
            asm!(
                "r0 = cmpxchg_64({word} + 0, r0, {new})",
                inout("r0") expected,
                word = in(reg) self.0.get(),
                new = in(reg) new,
                options(nostack),
            );
        }
        expected
    }
}

/// Adds to a counter that a preempted tracepoint on the same CPU may be changing too.
#[inline(always)]
pub fn add(counter: &mut u64, value: u64) {
    // SAFETY: `Shared` has the layout of `u64`, and the reference is exclusive.
    unsafe { &*core::ptr::from_mut(counter).cast::<Shared>() }.fetch_add(value);
}
