//! A BPF array that is mapped into the daemon's own memory.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

use super::bpf;

/// An atomic integer. An array has one word size, as atomics of different sizes must not overlap.
///
/// # Safety
/// Any bytes must make a valid value, and every access through a shared reference must be atomic.
pub unsafe trait Word {}
// SAFETY: it is an atomic integer.
unsafe impl Word for AtomicU32 {}
// SAFETY: it is an atomic integer.
unsafe impl Word for AtomicU64 {}

pub struct MappedArray<W> {
    fd: Arc<OwnedFd>,
    memory: MmapRaw,
    word: PhantomData<W>,
}

impl<W> MappedArray<W> {
    /// Maps all of an array. Its values' size must be a multiple of 8, or the kernel pads them.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let shape = bpf::shape_of(&fd)?;
        let bytes = shape.value_size as usize * shape.entries as usize;
        let memory = MmapOptions::new().len(bytes).map_raw(&fd)?;
        Ok(Self { fd: Arc::new(fd), memory, word: PhantomData })
    }

    /// The map's descriptor. A clone keeps the map alive without this mapping.
    pub fn handle(&self) -> &Arc<OwnedFd> {
        &self.fd
    }
}

impl<W: Word> Deref for MappedArray<W> {
    type Target = [W];

    fn deref(&self) -> &[W] {
        let words = self.memory.len() / size_of::<W>();
        // SAFETY: the mapping is page-aligned and lives as long as `self`. A BPF map never shrinks,
        // and this mapping is only ever used as atomic words of this one size.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), words) }
    }
}

impl<W> AsFd for MappedArray<W> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
