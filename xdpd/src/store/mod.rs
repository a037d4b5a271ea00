//! Keeps the state in SQLite. A save writes only what differs, in one transaction.

mod attacks;
mod backup;
mod blobs;
mod bookmarks;
mod database;
mod edits;
mod failure;
mod file_layer;
mod generation;
mod last_runs;
mod migrations;
mod saved;
mod space;
mod version_1;

#[cfg(test)]
mod tests;

pub use backup::add_history;
pub use database::{path_in, purge};
pub use saved::Store;
