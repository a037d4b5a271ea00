//! The sockets that clients reach the daemon through, and who is at their other end.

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
