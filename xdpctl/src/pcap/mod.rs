//! Capture files: reading those of other tools, and writing our own.

mod cooked;
mod read;
mod summary;
mod write;

pub use read::{Frame, Notes, open, read};
pub use summary::summarize;
pub use write::Encoder;
