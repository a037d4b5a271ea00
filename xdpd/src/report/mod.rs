//! Describes a snapshot and the kernel's counters, for the API and the metrics alike.

pub mod listings;
mod stats;
mod status;

pub use stats::{ACTIONS, TARGETS, errno_names, rule_traffic, stats};
pub use status::status;
