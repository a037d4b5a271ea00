//! Attaching to network interfaces, and following them as they change.

mod attach;
mod boot;
mod devices;
mod names;
