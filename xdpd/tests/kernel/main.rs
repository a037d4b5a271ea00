//! Tests of the real programs and binaries in a real kernel, grouped by topic. Each test has its
//! own namespaces. Most start from `support::testbed::Testbed`.
//!
//! A test without a mark runs on the host in parallel with others, and in the guests of `--vm`. A
//! mark such as `#[needs(idle_cpus)]` changes that. `xtask/src/tests/marks.rs` lists the marks.

#[macro_use]
extern crate xdpd_marks;

mod actions;
mod api;
mod bytecode;
mod connections;
mod diagnostics;
mod guard;
mod guest;
mod interfaces;
mod lifecycle;
mod networks;
mod policy;
mod real_programs;
mod release;
mod sets;
mod steering;
mod support;

#[test]
fn each_mark_is_on_a_test() {
    xdpd_lab::marks::check_and_print();
}
