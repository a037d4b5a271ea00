//! Takes a change through its three steps: prepare it, swap it in, and free what it has replaced.

mod dataplane;
mod live;
mod placer;
mod prepare;
mod reclaimer;
mod retire;
mod swap;
mod view;

pub use dataplane::Dataplane;
pub use live::CompiledInterface;
pub use prepare::{BuildJob, BuiltParts, Wait};
pub use view::{Attached, View};
