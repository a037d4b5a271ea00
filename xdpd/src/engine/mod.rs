//! The one thread that changes anything. Everyone else reads the snapshots that it publishes.

mod bulk;
mod change;
mod confirm;
mod core;
mod draft;
mod draft_sets;
mod enforce;
mod expiry;
mod handle;
mod hazards;
mod last_runs;
mod lockout;
mod nic;
mod presence;
mod recent_edits;
mod request;
mod review;
mod snapshot;
mod start;
mod thread;
mod transact;
mod turns;
mod upkeep;

pub use change::{Change, some};
pub use core::Engine;
pub use handle::Handle;
pub use nic::Nics;
pub use request::{Receipt, Request};
pub use snapshot::Snapshot;
