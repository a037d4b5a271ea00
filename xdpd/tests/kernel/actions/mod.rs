//! The actions that send a frame elsewhere or answer it.

mod attach_types;
mod forwarding;
pub mod handover;
pub mod programs;
mod redirects;
mod rejects;
mod routes;
