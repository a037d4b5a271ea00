//! Works out from sampled packets what traffic consists of, and which rules would stop a flood.
//!
//! It knows no attack by name, and does no IO.

#![forbid(unsafe_code)]

mod breakdown;
mod calm;
mod class;
mod marks;
mod measure;
mod plan;
mod sample;
mod signature;
mod suggest;
mod unwanted;
mod volume;

#[cfg(test)]
mod tests;

pub use breakdown::{Breakdown, Row, breakdowns};
pub use calm::Calm;
pub use measure::{Measure, Remedy};
pub use plan::{Plan, Scene};
pub use sample::{Sample, Threshold};
pub use signature::Signature;
pub use suggest::Suggestion;
pub use volume::Volume;
pub use xdpd_policy::ip_address as address;
