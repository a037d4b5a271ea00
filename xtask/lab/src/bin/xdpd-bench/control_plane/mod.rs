//! Experiments that time changes to the running daemon, and measure its memory.

pub mod bans;
pub mod fleet;
pub mod loading;
pub mod rule_changes;
pub mod stalls;
