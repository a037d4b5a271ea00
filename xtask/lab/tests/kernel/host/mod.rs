//! Tests that need tools which the guests lack.

mod fail2ban;
mod prometheus;
mod python;
mod readers;
mod top;
