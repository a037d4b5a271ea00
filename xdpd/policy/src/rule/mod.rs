//! A rule: its matches, limits and options, and how it is checked, stored and printed.

pub mod criteria;
pub mod definition;
mod keys;
pub mod limit;
pub mod matches;
pub mod print;
pub mod validation;
