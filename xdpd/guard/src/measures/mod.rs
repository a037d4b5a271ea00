//! Chooses the least harmful rules against what the evidence has found.

mod choose;
mod measure;
mod separate;
mod shedding;
mod sparing;

pub use choose::{Situation, open_ports};
pub use measure::{Layer, Measure, Remedy};
pub use shedding::{Load, Shedding};
pub use sparing::for_suitable_addresses;
