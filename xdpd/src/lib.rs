//! The XDP daemon. This library exists for its binary and its fuzz target, and has no stable API.

mod api;
mod backup;
mod cli;
mod commands;
mod config;
mod daemon;
mod doctor;
mod engine;
mod history;
mod insight;
mod logging;
mod metrics;
mod report;
mod services;
mod state;
mod store;
mod threads;
mod transport;

#[doc(hidden)]
pub use commands::{check_text, main};
