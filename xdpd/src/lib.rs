//! The XDP daemon. This library exists for its binary and its fuzz target, and has no stable API.

mod api;
mod backup;
mod balance;
mod cli;
mod commands;
mod config;
mod daemon;
mod doctor;
mod engine;
mod events;
mod guard;
mod history;
mod insight;
mod logging;
mod metrics;
mod reload;
mod report;
mod run;
mod sampling;
mod sflow;
mod sources;
mod state;
mod store;
mod traffic;
mod transport;

#[doc(hidden)]
pub use {commands::check_text, run::main};
