//! Turns the API's requests into checked values and changes. `report` converts the other way.

mod policy;
mod steps;
mod values;

pub use policy::filter;
pub use steps::{add_step, is_for_fleet};
pub use values::{address, given, holder, optional, parse};
