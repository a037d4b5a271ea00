//! A plain model of what the datapath should do, for tests to compare the real bytecode with.
//!
//! It shares no code with xdpd. It has its own parser, tries the rules one by one, and keeps the
//! exchanges behind `state` in ordinary sets.

mod comparison;
mod exchanges;
mod fields;
mod policy;
mod random;

pub use comparison::{Comparison, Counters, read_capture};
pub use exchanges::{Exchanges, Socket, Tuple};
pub use fields::{Fields, Number, State};
pub use policy::{Block, Condition, Decision, Policy, Rule, Side};
pub use random::Random;
