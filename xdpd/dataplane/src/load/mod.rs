//! Specialises the programs for a policy, binds them to their maps, and loads them.

pub mod binding;
mod callee_kind;
pub mod callees;
pub mod dispatch;
pub mod feature_maps;
pub mod kernel;
pub mod loader;
mod offsets;
pub mod queues;
mod sites;
pub mod stages;
pub mod tables;
pub mod tracepoints;
