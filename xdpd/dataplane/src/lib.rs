//! Loads a policy into the kernel, and replaces it without a moment in which packets go unfiltered.
//! This is the only crate that loads programs.
//!
//! Start at [`Dataplane`]. Each module uses only those that are listed before it.

mod sys;

mod maps;

mod resources;

mod routes;

mod load;

mod attach;

mod observe;

mod apply;

mod probes;
mod test_run;

pub use apply::{Attached, BuildJob, BuiltParts, CompiledInterface, Dataplane, View, Wait};
pub use attach::{Goal, clean_up, pinned_devices};
pub use maps::grace::Grace;
pub use maps::pins::PinDir;
pub use observe::{Filter, OpenTap};
pub use probes::{enable_run_time_statistics, lacks_multi_buffer_xdp};
pub use resources::counters::sum;
pub use resources::ledger::Ledger;
pub use resources::reports::Reports;
pub use resources::sampler::{STEPS, Sampler, SamplingRate};
pub use resources::sets::{SetMap, build_sets};
pub use resources::sources::{Census, Sources, now as monotonic_nanoseconds};
pub use resources::steering::{BucketReading, SteeredPool};
pub use routes::summary::follow_route_summary;
pub use sys::bpf::run_time;
pub use test_run::{Assumed, TestRun};

/// Lets this crate's tests load a program with maps of their own choice.
#[doc(hidden)]
pub mod for_tests {
    pub use crate::load::loader::{Loader, load_classifier};
    pub use crate::maps::bindings::Bindings;
    pub use crate::resources::banks::RuleMap;
}
