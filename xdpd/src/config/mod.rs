//! Reads the config file and its lists into the file layer, and exports a policy as a config file.

mod budget;
mod convert;
mod export;
mod files;
mod include;
mod lists;
mod locate;
mod schema;
mod source;
mod split;

#[cfg(test)]
mod large_tests;
#[cfg(test)]
mod tests;

pub use export::export;
pub use files::{Disk, Sent};
pub use lists::{read_list, read_set};
pub use locate::locate;
pub use source::{Config, DEFAULT_PATH, Source};
