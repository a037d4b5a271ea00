//! The one thread that changes the policy. Everyone else reads the snapshots that it publishes.
//!
//! `worker` is the thread and its queue. It calls `coordinator`, which takes a change through its
//! steps, using `changes` (what to do, and whether it is allowed) and `parts` (the state).

mod changes;
mod coordinator;
mod hazards;
mod parts;
mod snapshot;
mod worker;

pub use changes::{Change, MAX_COVERS, MAX_WARNINGS, Receipt, Request, short_list};
pub use coordinator::Engine;
pub use parts::Nics;
pub use snapshot::Snapshot;
pub use worker::Handle;
