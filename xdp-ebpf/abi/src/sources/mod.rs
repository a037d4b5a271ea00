//! The memory of sources, behind the match `known`, the action `challenge` and the guard.
//!
//! The logic is written once, over the trait [`Memory`]. The eBPF programs run it on a pinned map,
//! the daemon on its mapping of that map, and the guard's simulation on a plain vector.
//!
//! CPUs write without a lock. A race can lose an update, which costs a client one more try.

mod branchless;
mod bucket;
pub mod challenge;
pub mod filter;
mod keys;
pub mod known;
mod memory;
pub mod services;
pub mod shed;
pub mod traffic;
pub mod visits;

pub use keys::{Client, Service, Source};
pub use memory::{Header, LAYOUT, LINE_WORDS, LINES, Line, Memory, Region};
