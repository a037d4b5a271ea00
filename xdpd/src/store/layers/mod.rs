//! Writes the policy's layers to tables and reads them back, also in earlier releases' formats.

pub mod blobs;
pub mod edits;
mod file_layer;
pub mod generation;
pub mod migrations;
pub mod version_1;
