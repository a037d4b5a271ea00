//! Sampled packets: their fields, their amounts, and the matches that describe them.

mod breakdown;
pub mod sample;
pub mod signature;
mod volume;

pub use breakdown::{Breakdown, Row, breakdowns};
pub use sample::{Sample, frame_length};
pub use signature::Signature;
pub use volume::Volume;
