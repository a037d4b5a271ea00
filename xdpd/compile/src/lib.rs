//! Turns a policy into the tables that the program reads. Does no IO, so it is tested without root.

#![forbid(unsafe_code)]

mod actions;
mod admission;
mod arena;
mod block;
mod buckets;
mod checks;
mod class_rows;
mod classes;
mod fields;
mod limits;
mod memory;
mod order;
mod placement;
mod ranges;
mod rows;
mod rules;
mod sets;
mod trie;
mod uses;

#[cfg(test)]
mod tests;

pub use admission::queues;
pub use buckets::assign_cpus;
pub use class_rows::ClassRows;
pub use classes::Classes;
pub use limits::limit_record;
pub use memory::{NoRoom, copy_in};
pub use placement::{Placement, Router};
pub use rules::{CompiledRules, constants};
pub use sets::{Pace, SetTable};
