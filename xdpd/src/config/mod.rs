//! Reads the config file and its lists into the file's layer, and writes a policy back as one.

mod convert;
mod export;
mod lists;
mod locate;
mod schema;
mod source;

#[cfg(test)]
mod tests;

pub use export::export;
pub use lists::{open_file, read_set};
pub use locate::locate;
pub use source::{Config, DEFAULT_PATH, Source};
