//! The layers that a policy comes from, and their merge into the one policy in force.

pub mod policy;
pub mod resolve;
pub mod sources;
pub mod state;
