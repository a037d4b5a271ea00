//! Reads the compiled rules, whose address the loader writes into the instructions.

use bytemuck::Pod;
use xdpd_abi::tables::{Header, TAIL_BYTES};
use xdpd_abi::trie::{Cell, Cells, Entry, Path};

use super::settings::placeholder;

/// The record or table whose offset is a setting. That takes one instruction.
macro_rules! record {
    ($($path:tt)+) => {
        $crate::sys::tables::fixed::<_, { $crate::sys::settings::placeholder!($($path)+) }>()
    };
}

pub(crate) use record;

#[inline(always)]
pub fn fixed<T: Pod, const PLACEHOLDER: usize>() -> &'static T {
    const { assert!(size_of::<T>() <= TAIL_BYTES) };
    // SAFETY: the tail keeps it in the map, and any bytes make a `T`.
    unsafe { &*address::<PLACEHOLDER>().cast() }
}

#[inline(always)]
fn address<const PLACEHOLDER: usize>() -> *const u8 {
    let address;
    // SAFETY: the instruction moves a constant into its output and does nothing else.
    unsafe {
        core::arch::asm!("{} = {} ll", out(reg) address, const PLACEHOLDER, options(nomem, nostack));
    }
    address
}

/// Getting it afresh is cheaper than keeping it in a register across a call.
#[derive(Clone, Copy)]
pub struct Tables(*const u8);

impl Tables {
    #[inline(always)]
    pub fn get() -> Self {
        Self(address::<{ placeholder!(rules.start) }>())
    }

    /// The record or table at an offset, which the daemon has aligned for it.
    #[inline(always)]
    pub fn at<T: Pod>(self, mut offset: u64) -> &'static T {
        const { assert!(size_of::<T>() <= TAIL_BYTES) };
        // SAFETY: the mask and the tail keep it in the map, and any bytes make a `T`.
        unsafe {
            core::arch::asm!(
                "{} &= {}",
                inout(reg) offset,
                const placeholder!(rules.offset_mask),
                options(nomem, nostack),
            );
            &*self.0.add(offset as usize).cast()
        }
    }

    #[inline(always)]
    pub fn header(self) -> &'static Header {
        // SAFETY: the tables start with it.
        unsafe { &*self.0.cast() }
    }

    /// Returns `value`, of which neither the compiler nor the verifier then knows anything.
    ///
    /// It follows each path whose values have other bounds to the end of the program, and so would
    /// multiply the parser's paths by those of every lookup. Paths with blurred values merge.
    #[inline(always)]
    pub fn blur(self, mut value: u64) -> u64 {
        // SAFETY: it changes only its output. The compiler would move a later mask in front of a `^`.
        unsafe {
            core::arch::asm!(
                "{} ^= {}",
                inout(reg) value,
                in(reg) self.header().zero,
                options(pure, nomem, nostack),
            );
        }
        value
    }
}

impl Cells for Tables {
    #[inline(always)]
    fn entry(&self, word: u32) -> Entry {
        *self.at(u64::from(word) * 4)
    }

    #[inline(always)]
    fn path(&self, cell: u32) -> Option<Path> {
        Some(*self.at(u64::from(cell) * size_of::<Cell>() as u64))
    }
}
