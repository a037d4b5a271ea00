//! The parts of the engine. Each owns its state, and none knows the order of a change's steps.

mod host;
mod last_runs;
mod nics;
mod publisher;
mod storage;

pub use host::HostTracker;
pub use last_runs::LastRunLog;
pub use nics::Nics;
pub use publisher::{Chore, Publisher};
pub use storage::Storage;
