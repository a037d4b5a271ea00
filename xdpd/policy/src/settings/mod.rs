//! Each section of the config that is neither a rule nor a set.

pub mod access;
pub mod fleet;
pub mod guard;
pub mod interface;
pub mod network;
pub mod sflow;
pub mod table;
pub mod targets;
