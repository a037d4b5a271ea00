//! The small checked values that the rest is made of, each with one spelling as text.

pub mod action;
pub mod cpus;
pub mod fields;
pub mod holder;
pub mod icmp;
pub mod name;
pub mod payload;
pub mod prefixes;
pub mod rate;
pub mod text;
pub mod threshold;
pub mod time;
pub mod url;
