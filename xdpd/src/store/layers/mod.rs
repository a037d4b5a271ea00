//! How the policy's layers are written to tables and read back, also from an earlier release's.

pub mod blobs;
pub mod edits;
mod file_layer;
pub mod generation;
pub mod migrations;
pub mod version_1;
