//! Answers a packet from XDP: with a SYN cookie, a TCP reset or an ICMP error.

mod common;
mod cookie;
mod packet;
mod rejection;

pub use cookie::{Cookie, ask_for_cookie};
pub use packet::build;
pub use rejection::may_reject;
