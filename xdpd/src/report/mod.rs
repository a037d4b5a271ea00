//! Describes a snapshot and the kernel's counters, for the API and the metrics alike.

mod ledger;
pub mod listings;
pub mod outcomes;
mod stats;
mod status;

pub use outcomes::ACTIONS;
pub use stats::{TARGETS, errno_names, rule_traffic, stats};
pub use status::{mute_egresses, redirect_problems, status};
