//! A BPF array in the daemon's own address space.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY;
use memmap2::{MmapOptions, MmapRaw};

use super::bpf::{MapShape, create_map};

pub const MAPPABLE: u32 = 1 << 10;

pub struct MappedArray {
    fd: Arc<OwnedFd>,
    memory: MmapRaw,
}

impl MappedArray {
    /// `value_size` is a multiple of 8, so that the values have no padding between them.
    pub fn create(name: &str, value_size: u32, entries: u32) -> io::Result<Self> {
        let flags = MAPPABLE;
        let shape = MapShape { kind: BPF_MAP_TYPE_ARRAY as u32, value_size, entries, flags };
        Self::of(create_map(name, shape, None)?, value_size as usize * entries as usize)
    }

    /// The kernel refuses a length beyond the map's.
    pub fn of(fd: OwnedFd, bytes: usize) -> io::Result<Self> {
        Ok(Self { memory: MmapOptions::new().len(bytes).map_raw(&fd)?, fd: Arc::new(fd) })
    }

    /// Keeps the map without its mapping, and tells it from any other.
    pub fn handle(&self) -> &Arc<OwnedFd> {
        &self.fd
    }

    pub fn long_words(&self) -> &[AtomicU64] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8) }
    }
}

impl Deref for MappedArray {
    type Target = [AtomicU32];

    fn deref(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is only used atomically.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 4) }
    }
}

impl AsFd for MappedArray {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
