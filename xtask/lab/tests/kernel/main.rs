//! Tests of the real programs and binaries, in a real kernel, each in namespaces of its own.
//!
//! Those under `guest` need the devices and CPUs of the QEMU guests. Those under `host` need tools
//! that the guests lack. All others run in both.

mod access;
mod adaptive;
mod api;
mod attach;
mod background;
mod capacity;
mod capture;
mod cli;
mod confirm;
mod devices;
mod doctor;
mod examples;
mod explain;
mod fates;
mod filter;
mod forwarding;
mod guest;
mod handover;
mod host;
mod ledger;
mod limits;
mod no_gap;
mod parser;
mod probe;
mod profile;
mod redirects;
mod reference;
mod rules;
mod sets;
mod startup;
mod state;
mod steering;
mod testbed;
mod tunnels;
mod upgrade;
mod verifier;
