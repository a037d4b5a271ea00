//! Tests that need tools which the guests lack.

mod clock;
mod fail2ban;
mod prometheus;
pub mod python;
mod readers;
mod top;
