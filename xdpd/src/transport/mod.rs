//! The sockets that clients reach the daemon through, and the daemon's own HTTP client.

mod connection;
pub mod http;
mod limiter;
mod listeners;
mod proxy;
pub mod secrets;
pub mod socket;
pub mod tls;

pub use connection::{Connection, PING_INTERVAL, Peer};
pub use limiter::{ConnectionLimiter, accept};
pub use listeners::{Listeners, bind_tcp};
