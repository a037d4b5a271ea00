//! Every layout that xdpd and its eBPF programs share, defined once for both.
//!
//! [`maps`] lists every map. The values of a pinned map outlast the daemon, so their layouts are a
//! promise to later releases. Each daemon builds all other tables afresh for its own programs.

#![no_std]
#![forbid(unsafe_code)]

mod compiled;
mod connections;
pub mod context;
pub mod fields;
pub mod hash;
pub mod inspection;
pub mod ledger;
pub mod maps;
pub mod observe;
pub mod outcomes;
mod packet;
pub mod queues;
pub mod sampling;
pub mod sources;
pub mod trie;

pub use compiled::{settings, tables};
pub use connections::{flows, return_paths};

/// The version of the policy tables.
pub const TABLES_LAYOUT: u32 = 2;
