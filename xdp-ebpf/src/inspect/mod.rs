//! The stage for what lookup tables cannot do: `state`, `known`, `payload`, `continue`, challenges,
//! logs, bans and replies.
//!
//! A packet comes here only if it matches such a rule in the tables, or gets a `reject` default.

mod challenge;
mod matches;
mod payload;
mod report;
mod throttle;
mod walk;

pub use matches::passes_checks;
pub use walk::run;
