//! The memory that tables are written to.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

/// There is no room for this edit, so the tables have to be built anew.
#[derive(Debug)]
pub struct NoRoom;

/// Memory that packets may be reading: a mapped BPF array, or a vector in tests.
pub trait Words: Deref<Target = [AtomicU32]> {}

impl<T: Deref<Target = [AtomicU32]>> Words for T {}

/// For words that nothing refers to yet. The release store that publishes them orders these.
pub fn copy_in(to: &[AtomicU32], from: &[u32]) {
    for (word, &value) in to.iter().zip(from) {
        word.store(value, Ordering::Relaxed);
    }
}
