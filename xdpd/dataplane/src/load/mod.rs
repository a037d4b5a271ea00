//! Specialises the programs for a policy, binds them to their maps, and loads them.

mod callee_kind;
pub mod callees;
pub mod dispatch;
pub mod feature_maps;
pub mod kernel;
pub mod loader;
mod offsets;
mod patch;
pub mod programs;
pub mod queues;
pub mod stages;
pub mod tables;
pub mod tracepoints;
