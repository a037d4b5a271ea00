//! The gRPC server.

mod caller;
mod explain;
mod list_upload;
mod requests;
mod server;
mod service;
mod status;
mod streams;
mod traffic;
mod uploads;
mod watching;

pub use server::serve;
