//! Runs packets through the real bytecode in a real kernel, with no daemon.
//!
//! Each test creates its own namespaces and so needs root. Run them with `cargo xtask test`. To add
//! a test of the datapath, write a table of [`cases::Case`]s.

#[macro_use]
extern crate xdpd_marks;

mod actions;
mod cases;
mod limits;
mod maps;
mod parser;
mod reference;
mod reference_state;
mod rig;
mod sources;
mod state;

#[test]
fn each_mark_is_on_a_test() {
    xdpd_lab::marks::check_and_print();
}
