//! The gRPC server.

mod caller;
mod explain;
mod list_upload;
mod requests;
mod server;
mod service;
mod status;
mod streams;
mod uploads;

pub use server::serve;
