//! Tests of the real programs and binaries, in a real kernel, each in namespaces of its own.
//!
//! Those under `guest` need the devices and CPUs of the QEMU guests. Those under `host` need tools
//! that the guests lack. All others run in both.

mod api;
mod attach;
mod capacity;
mod cli;
mod filter;
mod forwarding;
mod ledger;
mod limits;
mod parser;
mod reference;
mod rules;
mod sets;
mod startup;
mod steering;
mod testbed;
mod verifier;
