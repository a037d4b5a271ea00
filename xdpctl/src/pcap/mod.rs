//! Capture files: reading those of other tools, and writing our own.

mod cooked;
mod frame;
mod output;
mod pcapng;
mod read;
mod summary;
mod write;

pub use frame::{Frame, Notes};
pub use output::{create, refuse_terminal};
pub use read::{open, read};
pub use summary::summarize;
pub use write::Encoder;
