//! Asks whether the kernel has IPsec policies for forwarded packets.

use std::io;

use netlink_sys::protocols::NETLINK_XFRM;

use super::socket::{Attributes, Socket};

const GET_POLICY_COUNTS: u16 = 0x25;
const COUNTS: u16 = 1;
/// The request's header: one word of flags.
const HEADER: [u8; 4] = [0; 4];

/// Counts the IPsec policies of the directions `out` and `fwd`.
pub fn policy_count() -> io::Result<u32> {
    let reply = Socket::open(NETLINK_XFRM)?.request(GET_POLICY_COUNTS, &HEADER)?.concat();
    let counts = Attributes::after_header(HEADER.len(), &reply)?.number::<[u32; 6]>(COUNTS);
    counts.map(|[_, out, forward, ..]| out + forward).ok_or(io::ErrorKind::InvalidData.into())
}
