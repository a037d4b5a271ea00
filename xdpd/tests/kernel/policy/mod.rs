//! Rules and rate limits: what they match, and what happens to the packets.

mod bans;
mod capacity;
pub mod examples;
mod filter;
mod language;
mod limits;
mod reference;
mod rules;
