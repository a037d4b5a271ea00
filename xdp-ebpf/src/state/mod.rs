//! Finds a packet's `state`: from the kernel's sockets where possible, and otherwise from the flow
//! table, which records what has left the host.

mod arriving;
mod connection;
mod endpoints;
mod leaving;
mod requests;
pub mod return_path;
pub mod sockets;
mod table;

pub use arriving::{ends_handshake, is_served, note_datagram, note_request, of};
pub use leaving::note_forwarded;
pub use requests::{is_old_request, note_udp};
