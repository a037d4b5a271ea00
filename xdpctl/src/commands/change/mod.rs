//! The commands that change the policy.

pub mod entries;
pub mod load;
pub mod report;
pub mod send;
