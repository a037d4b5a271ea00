//! The gRPC API and xdpctl, as their callers see them, and access control.

pub mod access;
mod advice;
mod cli;
mod grpc;
pub mod python;
