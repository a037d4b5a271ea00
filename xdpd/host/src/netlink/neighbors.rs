//! Makes the kernel revalidate neighbours that look unused because only XDP sends to them.

use std::io;

use libc::{NDA_DST, NDA_LLADDR, NUD_STALE, RTM_GETNEIGH, RTM_NEWNEIGH};
use netlink_packet_core::{DefaultNla, Emitable};
use netlink_packet_route::neighbour::{NeighbourFlags, NeighbourHeader};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::socket::{Attributes, Socket, encode};

/// Has the kernel probe each stale neighbour whose MAC address satisfies `is_used`.
pub fn probe_stale(is_used: impl Fn([u8; 6]) -> bool) -> io::Result<()> {
    let socket = Socket::open(NETLINK_ROUTE)?;
    for reply in socket.dump(RTM_GETNEIGH, &encode(&NeighbourHeader::default()))? {
        let header = NeighbourHeader::parse(&reply).map_err(io::Error::other)?;
        let attributes = Attributes::after_header(header.buffer_len(), &reply)?;
        if u16::from(header.state) == NUD_STALE
            && !header.flags.contains(NeighbourFlags::ExtLearned)
            && attributes.number(NDA_LLADDR).is_some_and(&is_used)
            && let Some(address) = attributes.bytes(NDA_DST)
        {
            let header = NeighbourHeader { flags: header.flags | NeighbourFlags::Use, ..header };
            let address = DefaultNla::new(NDA_DST, address.into());
            // If the neighbour has gone since the dump, the kernel handles its next packet anyway.
            let _ = socket.request(RTM_NEWNEIGH, &[encode(&header), encode(&address)].concat());
        }
    }
    Ok(())
}
