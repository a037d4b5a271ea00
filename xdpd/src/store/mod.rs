//! Keeps the state in SQLite. A save writes only what has changed, in one transaction.

mod backup;
mod database;
mod layers;
mod records;
mod saved;
mod space;

#[cfg(test)]
mod tests;

pub use backup::add_history;
pub use database::{StoreResult, path_in, purge, remove_database, sources_path_in};
pub use saved::Store;
