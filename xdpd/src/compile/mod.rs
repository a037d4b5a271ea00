//! Turns a policy into the tables that the program reads. Does no IO, so it is tested without root.

mod actions;
mod arena;
mod block;
mod buckets;
mod fields;
mod order;
mod rows;
mod rules;
mod sets;
mod trie;

#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

pub use buckets::assign_cpus;
pub use rules::{Inputs, Placement, RuleTables};
pub use sets::SetTable;

/// There is no room for this edit, so the tables have to be built anew.
#[derive(Debug)]
pub struct NoRoom;

/// Memory that packets may be reading: a mapped BPF array, or a vector in tests.
pub trait Words: Deref<Target = [AtomicU32]> {}

impl<T: Deref<Target = [AtomicU32]>> Words for T {}

/// For words that nothing refers to yet. The release store that publishes them orders these.
fn copy_in(to: &[AtomicU32], from: &[u32]) {
    for (word, &value) in to.iter().zip(from) {
        word.store(value, Ordering::Relaxed);
    }
}
