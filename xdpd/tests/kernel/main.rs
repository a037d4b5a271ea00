//! Tests of the real programs and binaries, in a real kernel, each in namespaces of its own.
//!
//! Those under `guest` need the devices and CPUs of the QEMU guests. Those under `host` need tools
//! that the guests lack. All others run in both. Those under `release` need git history.

mod access;
mod adaptive;
mod advice;
mod api;
mod attach;
mod background;
mod bans;
mod big_tcp;
mod boot;
mod capacity;
mod capture;
mod changes;
mod cli;
mod confirm;
mod connections;
mod cookies;
mod counters;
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
mod language;
mod ledger;
mod limits;
mod loads;
mod names;
mod no_gap;
mod ordering;
mod outages;
mod parser;
mod probe;
mod profile;
mod programs;
mod redirects;
mod reference;
mod rejects;
mod release;
mod routes;
mod rules;
mod sets;
mod stack;
mod startup;
mod state;
mod steering;
mod testbed;
mod tunnels;
mod verifier;
