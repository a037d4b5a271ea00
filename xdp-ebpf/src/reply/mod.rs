//! Answers a packet from XDP: with a SYN cookie, a SYN proof, a truncated DNS answer, a TCP reset
//! or an ICMP error.

mod common;
mod cookie;
mod dns;
mod packet;
mod rejection;

pub use common::is_unicast;
pub use cookie::{Cookie, ask_for_cookie, is_cookie_harmless};
pub use dns::{may_be_query, measure_query};
pub use packet::build;
pub use rejection::may_reject;
