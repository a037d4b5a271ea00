//! Finds the fields that rules match.

pub mod fields;
pub mod full;
pub mod headers;
pub mod ip_header;
pub mod parsed;
pub mod plain;
mod portless;
pub mod tunnel;
