//! Tests of the real programs and binaries, in a real kernel, each in namespaces of its own.
//!
//! Those under `guest` need the devices and CPUs of the QEMU guests. Those under `host` need tools
//! that the guests lack. All others run in both.

mod access;
mod confirm;
mod devices;
mod guest;
mod host;
mod no_gap;
mod probe;
mod state;
mod upgrade;
mod verifier;
