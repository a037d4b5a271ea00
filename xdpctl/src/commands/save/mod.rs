//! The commands that write files.

pub mod backup;
pub mod docs;
pub mod export;
