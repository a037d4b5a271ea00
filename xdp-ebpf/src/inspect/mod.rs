//! The stage for what lookup tables cannot do: `state`, `payload`, `continue`, logs, bans, replies.
//!
//! Only a packet that has matched such a rule in the tables comes here.

mod matches;
mod payload;
mod report;
mod throttle;
mod walk;

pub use matches::passes_checks;
pub use walk::run;
