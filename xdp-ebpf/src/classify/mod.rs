//! Finds a packet's first rule, at a cost that does not grow with the rules.

mod first_match;
mod search;
mod select;

pub use first_match::{first_match, matching_rules, next_match, rule_at};
