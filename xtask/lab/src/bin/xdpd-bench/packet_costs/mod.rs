//! Experiments that measure the nanoseconds that a program spends on each packet.

pub mod dpdk;
pub mod guard;
mod limits;
mod near_misses;
pub mod packets;
pub mod release;
pub mod scaling;
pub mod sockets;
pub mod steps;
pub mod tracepoints;
