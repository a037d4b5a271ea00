//! Every layout that xdpd and its eBPF programs share, defined once for both.
//!
//! [`ledger`], [`flows`], [`queues::Queue`] and [`context::ENTRY_LAYOUT`] describe what stays pinned
//! when the daemon ends, so they are promises to later releases. The rest describes policy tables,
//! which each daemon builds afresh for the programs that it carries.

#![no_std]
#![forbid(unsafe_code)]

pub mod context;
pub mod fields;
pub mod flows;
pub mod hash;
pub mod inspection;
pub mod ledger;
pub mod observe;
pub mod outcomes;
pub mod queues;
pub mod return_paths;
pub mod sampling;
pub mod settings;
pub mod tables;
pub mod trie;

/// The version of the policy tables.
pub const TABLES_LAYOUT: u32 = 2;
