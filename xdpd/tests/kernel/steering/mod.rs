//! Steering packets to pools of CPUs.

pub mod adaptive;
mod ledger;
mod pools;
mod queues;
mod tunnels;
