//! Sets of addresses: their entries, who holds each, and what the config says of them.

pub mod config;
pub mod entries;
pub mod hold;
pub mod set;
pub mod widths;
