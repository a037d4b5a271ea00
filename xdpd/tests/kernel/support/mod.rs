//! Helpers that the tests of every topic share.

pub mod fates;
pub mod probe;
pub mod testbed;
