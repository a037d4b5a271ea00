//! Tests of the real programs and binaries, in a real kernel, each in namespaces of its own.
//!
//! A test with no mark runs on the host beside others, and in the guests of `--vm`. Otherwise it
//! says what it needs, as in `#[needs(idle_cpus)]`: `xtask/src/tests/marks.rs` has the list.

#[macro_use]
extern crate xdpd_marks;

mod access;
mod adaptive;
mod advice;
mod api;
mod attach;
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
mod holders;
mod host;
mod includes;
mod language;
mod ledger;
mod limits;
mod loads;
mod names;
mod no_gap;
mod old_pins;
mod ordering;
mod outages;
mod probe;
mod profile;
mod programs;
mod queues;
mod real_time;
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

#[test]
fn each_mark_is_on_a_test() {
    xdpd_lab::marks::check_and_print();
}
