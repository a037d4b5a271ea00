//! Reads the compiled rules.

use bytemuck::Pod;
use xdpd_abi::tables::{Header, TAIL_BYTES};
use xdpd_abi::trie::{Cell, Cells, Entry, Path};

use super::maps::RULES;
use super::settings::setting;

#[derive(Clone, Copy)]
pub struct Tables(*const u8);

impl Tables {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        RULES.get_ptr(0).map(|start| Self(start.cast()))
    }

    /// The record at an offset, which the daemon has aligned for it.
    #[inline(always)]
    pub fn at<T: Pod>(self, offset: u64) -> &'static T {
        const { assert!(size_of::<T>() <= TAIL_BYTES) };
        // SAFETY: the mask and the tail keep it in the map, and any bytes make a `T`.
        unsafe { &*self.0.add((offset & setting!(rules.offset_mask)) as usize).cast() }
    }

    #[inline(always)]
    pub fn header(self) -> &'static Header {
        // SAFETY: the tables start with it.
        unsafe { &*self.0.cast() }
    }

    /// Returns `value`, of which the verifier then knows nothing.
    ///
    /// It follows each path whose values have other bounds to the end of the program, and so would
    /// multiply the parser's paths by those of every lookup. Paths with blurred values merge.
    #[inline(always)]
    pub fn blur(self, value: u64) -> u64 {
        value ^ self.header().zero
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
