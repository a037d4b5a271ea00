//! Decides whether a device can run XDP in native mode, and send redirected frames.

mod egress;
pub mod last_run;
pub mod obstacles;
#[cfg(test)]
mod tests;
