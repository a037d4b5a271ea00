//! Turns a policy into the tables that the program reads. Does no IO, so it is tested without root.

#![forbid(unsafe_code)]

mod actions;
mod block;
mod matching;
mod memory;
mod placement;
mod rules;
mod sets;
mod trie;
mod uses;

#[cfg(test)]
mod tests;

pub use actions::admission::queues;
pub use actions::buckets::assign_cpus;
pub use actions::limits::limit_record;
pub use matching::class_rows::ClassRows;
pub use memory::{NoRoom, copy_in};
pub use placement::{Placement, Router};
pub use rules::{CompiledRules, Interfaces, constants};
pub use sets::classes::Classes;
pub use sets::{Pace, SetTable};
