//! Every layout that xdpd and its eBPF programs share, defined once for both.
//!
//! There are two groups. [`ledger`] describes pinned maps that outlive the daemon, so its layout is
//! a promise to later releases. The rest describes policy tables, which each daemon builds afresh
//! for the programs that it carries.

#![no_std]
#![forbid(unsafe_code)]

pub mod ledger;
pub mod observe;
pub mod settings;
pub mod tables;
pub mod trie;

/// The version of everything but [`ledger`].
pub const TABLES_LAYOUT: u32 = 1;
