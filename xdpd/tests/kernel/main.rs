//! Tests of the real programs and binaries, in a real kernel, each in namespaces of its own.
//!
//! A test with no mark runs on the host beside others, and in the guests of `--vm`. Otherwise it
//! says what it needs, as in `#[needs(idle_cpus)]`: `xtask/src/tests/marks.rs` has the list.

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
mod policy;
mod release;
mod sets;
mod steering;
mod support;

#[test]
fn each_mark_is_on_a_test() {
    xdpd_lab::marks::check_and_print();
}
