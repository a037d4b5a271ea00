//! The guard of one interface, from one step to the next.

mod destination;
mod events;
mod history;
mod interface;
mod overload;
mod probe;
mod review;
mod spread;

pub use events::{DestinationStatus, Event, MeasureId, Observations};
pub use interface::Watch;
