//! Describes a snapshot and the kernel's counters, for the API and the metrics alike.

mod ledger;
pub mod listings;
mod stats;
mod status;

pub use stats::{TARGETS, errno_names, stats};
pub use status::status;
