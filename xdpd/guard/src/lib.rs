//! The guard's reasoning: finds floods by evidence, and chooses the rules that stop them.
//!
//! It has no IO, clock or thread. [`Watch::step`] takes the time and what was observed, and returns
//! events. Each module uses only those that are listed before it.

#![forbid(unsafe_code)]

mod packets;

mod evidence;

mod measures;

mod suggest;
mod watch;

pub use evidence::{
    Evidence, Host, Server, ServiceKey, ServiceRecord, Services, StackCounts, Vector,
};
pub use measures::{Layer, Measure, Remedy};
pub use packets::{Breakdown, Row, Sample, Signature, Volume, breakdowns, frame_length};
pub use suggest::{Advice, Suggestion, advise};
pub use watch::{DestinationStatus, Event, MeasureId, Observations, Watch};
pub use xdpd_policy::ip_address as address;

/// All times are nanoseconds of the monotonic clock, as in the memory of sources.
const SECOND: u64 = 1_000_000_000;
