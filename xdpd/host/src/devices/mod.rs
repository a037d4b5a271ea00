//! Describes the network devices and their drivers.

mod device;
pub mod drivers;
mod names;
pub mod recorded;
pub mod topology;

pub use device::{Device, Feature, Host, Setup, Shape};
