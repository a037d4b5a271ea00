//! Tests that need tools or a kernel which the guests lack.

mod allow_lists;
mod attach_types;
mod clock;
mod crowdsec;
mod downloads;
mod fail2ban;
mod feeds;
mod fleet;
mod guard;
mod large_configs;
mod prometheus;
pub mod python;
mod readers;
mod sflow;
mod short_buffers;
mod top;
mod traffic;
