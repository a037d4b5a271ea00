//! Finds a packet's first matching rule with bit vectors, without trying the rules one by one.

mod first_match;
mod search;
mod select;

pub use first_match::{first_match, matching_rules, next_match, rule_at};
