//! The memory that tables are written to.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

/// The table is full. After an edit fails with this, the tables have to be rebuilt.
#[derive(Debug)]
pub struct NoRoom;

/// Memory that packets may be reading: a mapped BPF array, or a vector in tests.
pub trait Words: Deref<Target = [AtomicU32]> {}

impl<T: Deref<Target = [AtomicU32]>> Words for T {}

/// Copies to words that no packet can reach yet. A later release store publishes them.
pub fn copy_in(to: &[AtomicU32], from: &[u32]) {
    for (word, &value) in to.iter().zip(from) {
        word.store(value, Ordering::Relaxed);
    }
}
