//! The commands that print the daemon's state.

pub mod attack;
pub mod fleet;
pub mod guard;
pub mod listings;
pub mod stats;
pub mod status;
pub mod why;
