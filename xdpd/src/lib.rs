//! The XDP daemon. This library exists for its binary and its fuzz target, and has no stable API.

mod api;
mod balance;
mod cli;
mod compile;
mod config;
mod crowd;
mod daemon;
mod dataplane;
mod doctor;
mod engine;
mod error;
mod host;
mod insight;
mod listeners;
mod metrics;
mod policy;
mod report;
mod serve;
mod state;
mod store;
mod sys;
mod tasks;

#[doc(hidden)]
pub use tasks::{check_text, main};
