//! What the daemon compiles a policy into: tables, and the constants that specialise a program.

pub mod settings;
pub mod tables;
