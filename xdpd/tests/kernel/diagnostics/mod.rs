//! The tools that show what xdpd is doing: counters, captures, samples and `xdpctl doctor`.

mod capture;
pub mod counters;
pub mod doctor;
mod explain;
mod profile;
mod prometheus;
mod readers;
mod sflow;
mod top;
mod traffic;
