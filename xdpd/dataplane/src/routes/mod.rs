//! Copies into maps what the programs need to know about the host's routes.

mod classes;
pub mod return_paths;
pub mod summary;
