//! Reads the compiled rules, whose address the loader writes into the instructions.
//!
//! References into a bank are sound because the daemon writes only to a bank that no packet can be
//! reading, or to rows that nothing refers to yet.

use core::mem::offset_of;

use bytemuck::Pod;
use xdpd_abi::context::{Arrival, LINKS};
use xdpd_abi::tables::{Constants, Control, FIRST_BANK, Interface, Selector, TAIL_BYTES};
use xdpd_abi::trie::{Cell, Cells, Entry, Path};

use super::barriers::hide_from_compiler;
use super::settings::{map_address, masked, offset};

#[inline(always)]
fn map_start() -> *const u8 {
    map_address::<{ offset!(tables.rules_map) }>()
}

#[inline(always)]
pub fn constants() -> &'static Constants {
    // SAFETY: the map starts with the constants, which never change.
    unsafe { &*map_start().cast() }
}

/// Returns `value`, and makes both the compiler and the verifier forget what they know about it.
///
/// The verifier cannot prune paths whose values have different bounds, so it would multiply the
/// parser's paths by those of every lookup. Paths whose values are hidden look alike, and merge.
#[inline(always)]
pub fn hide_from_verifier(mut value: u64) -> u64 {
    // SAFETY: it changes only its output. (A plain `^` would be reordered with a later mask.)
    unsafe {
        core::arch::asm!(
            "{} ^= {}",
            inout(reg) value,
            in(reg) constants().zero,
            options(pure, nomem, nostack),
        );
    }
    value
}

/// Reads the link's current selector, which the daemon may change at any time.
#[inline(always)]
pub fn selector(arrival: Arrival) -> Selector {
    let offset = offset_of!(Control, selectors) + (arrival.link() % LINKS) as usize * 4;
    // SAFETY: the offset is inside the array of selectors.
    unsafe { map_start().add(offset).cast::<Selector>().read_volatile() }
}

#[inline(always)]
pub fn interface(selector: Selector) -> &'static Interface {
    let offset = masked::<{ offset!(tables.interface_mask) }>(selector.0.into());
    // SAFETY: the mask aligns the offset, the mask and `TAIL_BYTES` keep the record in the map, and
    // any bytes make an `Interface`.
    unsafe { &*map_start().add(FIRST_BANK + offset).cast() }
}

/// One version of the policy.
#[derive(Clone, Copy)]
pub struct Bank(*const u8);

impl Bank {
    #[inline(always)]
    pub fn of(selector: Selector) -> Self {
        let offset = masked::<{ offset!(tables.bank_mask) }>(selector.0.into());
        Self(map_start().wrapping_add(offset))
    }

    /// The record or table that is at the same offset in every bank.
    #[inline(always)]
    pub fn fixed<T: Pod, const OFFSET: usize>(self) -> &'static T {
        const { assert!(size_of::<T>() <= TAIL_BYTES && OFFSET.is_multiple_of(align_of::<T>())) };
        // SAFETY: every bank reaches the offset, the tail holds the rest, and any bytes make a `T`.
        unsafe { &*self.0.add(FIRST_BANK + OFFSET).cast() }
    }

    /// The record or table at an offset.
    #[inline(always)]
    pub fn at<T: Pod>(self, offset: u64) -> &'static T {
        const { assert!(size_of::<T>() <= TAIL_BYTES && align_of::<T>() <= 8) };
        let offset = match align_of::<T>() {
            1 => masked::<{ offset!(tables.offset_masks[0]) }>(offset),
            2 => masked::<{ offset!(tables.offset_masks[1]) }>(offset),
            4 => masked::<{ offset!(tables.offset_masks[2]) }>(offset),
            _ => masked::<{ offset!(tables.offset_masks[3]) }>(offset),
        };
        // SAFETY: the mask aligns the offset, the mask and `TAIL_BYTES` keep the record in the map,
        // and any bytes make a `T`.
        unsafe { &*self.0.add(offset).add(FIRST_BANK).cast() }
    }
}

impl Cells for Bank {
    #[inline(always)]
    fn entry(&self, word: u32) -> Entry {
        *self.at(u64::from(word) * 4)
    }

    #[inline(always)]
    fn path(&self, cell: u32) -> Option<Path> {
        Some(*self.at(u64::from(cell) * size_of::<Cell>() as u64))
    }

    #[inline(always)]
    fn words(&self, cell: u32) -> Option<impl Fn(u64) -> u32> {
        let words: &Cell = self.at(u64::from(cell) * size_of::<Cell>() as u64);
        Some(|at| words[at as usize % words.len()])
    }

    #[inline(always)]
    fn hide(value: u64) -> u64 {
        hide_from_compiler(value)
    }
}
