//! Access to map values that another CPU, a tracepoint or the daemon may write at the same time.
//!
//! Such a value is never behind a Rust reference, which would promise that nobody else changes it.

use core::arch::asm;

use bytemuck::Pod;

/// A pointer to a `T` in a map, which outlives the program.
#[derive(Clone, Copy)]
pub struct Slot<T>(*mut T);

/// The [`Slot`] of one field of a slot's value.
macro_rules! member {
    ($slot:expr, $($field:ident).+) => {{
        let whole = $crate::sys::slot::Slot::as_ptr($slot);
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: a member lies inside its value.
        unsafe {
            $crate::sys::slot::Slot::new(&raw mut (*whole).$($field).+)
        }
    }};
}

pub(crate) use member;

impl<T: Pod> Slot<T> {
    /// # Safety
    /// `value` points at an aligned `T` in a map, to which there is no reference.
    #[inline(always)]
    pub unsafe fn new(value: *mut T) -> Self {
        Self(value)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.0
    }

    /// A value of up to 64 bits is read in one instruction, and so cannot tear.
    #[inline(always)]
    pub fn load(self) -> T {
        // SAFETY: see `new`, and any bytes make a `T`.
        unsafe { self.0.read_volatile() }
    }

    /// The same slot, with an address dependency on a value that was loaded earlier. That keeps the
    /// two loads in order on arm64. Linux 6.1 has no memory barrier for BPF.
    #[inline(always)]
    pub fn after(mut self, loaded: u64) -> Self {
        // SAFETY: it adds zero to the address.
        unsafe {
            asm!(
                "{loaded} &= 0",
                "{address} += {loaded}",
                loaded = inout(reg) loaded => _,
                address = inout(reg) self.0,
                options(readonly, nostack),
            );
        }
        self
    }

    #[inline(always)]
    pub fn store(self, value: T) {
        // SAFETY: see `new`.
        unsafe { self.0.write_volatile(value) }
    }
}

impl<T: Pod, const N: usize> Slot<[T; N]> {
    #[inline(always)]
    pub fn get(self, index: usize) -> Option<Slot<T>> {
        (index < N).then(|| self.wrapping(index))
    }

    /// The item at `index % N`.
    #[inline(always)]
    pub fn wrapping(self, index: usize) -> Slot<T> {
        Slot(self.0.cast::<T>().wrapping_add(index % N))
    }
}

/// These use `asm!`, because Rust's atomics have no read-modify-write operations on BPF.
impl Slot<u64> {
    /// A non-atomic add, for a per-CPU counter that only one kind of program writes.
    #[inline(always)]
    pub fn count(self, more: u64) {
        self.store(self.load().wrapping_add(more));
    }

    /// Returns the previous value.
    #[inline(always)]
    pub fn fetch_add(self, mut value: u64) -> u64 {
        // SAFETY: see `new`, and the instruction is atomic.
        unsafe {
            asm!(
                "{value} = atomic_fetch_add((u64 *)({word} + 0), {value})",
                value = inout(reg) value,
                word = in(reg) self.0,
                options(nostack),
            );
        }
        value
    }

    #[inline(always)]
    pub fn set_bits(self, bits: u64) {
        // SAFETY: as for `fetch_add`.
        unsafe {
            asm!(
                "lock *(u64 *)({word} + 0) |= {bits}",
                bits = in(reg) bits,
                word = in(reg) self.0,
                options(nostack),
            );
        }
    }

    /// Returns the previous value.
    #[inline(always)]
    pub fn swap(self, mut value: u64) -> u64 {
        // SAFETY: as for `fetch_add`.
        unsafe {
            asm!(
                "{value} = xchg_64({word} + 0, {value})",
                value = inout(reg) value,
                word = in(reg) self.0,
                options(nostack),
            );
        }
        value
    }

    /// Stores `new` if the word is `expected`. Returns the previous value either way.
    #[inline(always)]
    pub fn compare_and_swap(self, mut expected: u64, new: u64) -> u64 {
        // SAFETY: as for `fetch_add`.
        unsafe {
            asm!(
                "r0 = cmpxchg_64({word} + 0, r0, {new})",
                inout("r0") expected,
                word = in(reg) self.0,
                new = in(reg) new,
                options(nostack),
            );
        }
        expected
    }
}
