//! The guard in front of real servers, with real clients. Most tests run twice, first with the
//! guard off and then with it on, and print the figures of both runs.

mod containers;
mod dns;
pub mod harness;
mod ipvs;
mod long_paths;
mod quic;
mod tunnels;
