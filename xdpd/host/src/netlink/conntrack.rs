//! Lists the TCP connections that netfilter tracks for other hosts and for containers.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::ifaddrs::getifaddrs;

use super::socket::{Attributes, Socket};
use crate::kernel::sysctls;

/// `NFNL_SUBSYS_CTNETLINK` and `IPCTNL_MSG_CT_GET`
const GET_CONNECTIONS: u16 = 1 << 8 | 1;
/// An `nfgenmsg` for every family.
const HEADER: [u8; 4] = [0; 4];
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_PROTOINFO: u16 = 4;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// The attributes of the source, then of the destination: IPv4 address, IPv6 address and port.
const ENDPOINT_ATTRIBUTES: [(u16, u16, u16); 2] = [(1, 3, 2), (2, 4, 3)];
/// The conntrack states ESTABLISHED, FIN_WAIT and CLOSE_WAIT.
const OPEN_STATES: std::ops::RangeInclusive<u8> = 3..=5;

#[derive(Clone, Copy)]
pub struct Direction {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

pub fn is_in_use() -> bool {
    sysctls::number("net/netfilter/nf_conntrack_count").unwrap_or(0) > 0
}

/// Calls `take` for each direction of a forwarded connection that may arrive from outside.
pub fn each_forwarded(mut take: impl FnMut(Direction)) -> io::Result<()> {
    // Do not ask unless conntrack is in use, because the request would load its module.
    if !is_in_use() {
        return Ok(());
    }
    let own = own_addresses()?;
    Socket::open(NETLINK_NETFILTER)?.dump_each(GET_CONNECTIONS, &HEADER, |reply| {
        let Some(both @ [original, reverse]) = open_connection(reply) else { return };
        let is_translated = (original.from, original.to) != (reverse.to, reverse.from);
        let is_to_host = |direction: &Direction| own.contains(&direction.to.ip());
        if !both.iter().any(is_to_host) {
            both.into_iter().for_each(&mut take);
        } else if is_translated {
            both.into_iter().filter(is_to_host).for_each(&mut take);
        }
    })
}

fn own_addresses() -> io::Result<HashSet<IpAddr>> {
    let all = getifaddrs()?.filter_map(|entry| entry.address).filter_map(|socket| {
        let v4 = socket.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(all.collect())
}

fn open_connection(reply: &[u8]) -> Option<[Direction; 2]> {
    let all = Attributes::after_header(HEADER.len(), reply).ok()?;
    let details = all.nested(CTA_PROTOINFO).ok()?;
    let state: u8 = details.nested(CTA_PROTOINFO_TCP).ok()?.number(CTA_PROTOINFO_TCP_STATE)?;
    OPEN_STATES.contains(&state).then_some(())?;
    let [original, reverse] =
        [CTA_TUPLE_ORIG, CTA_TUPLE_REPLY].map(|tuple| direction(&all.nested(tuple).ok()?));
    Some([original?, reverse?])
}

fn direction(tuple: &Attributes<'_>) -> Option<Direction> {
    let (ip, proto) = (tuple.nested(CTA_TUPLE_IP).ok()?, tuple.nested(CTA_TUPLE_PROTO).ok()?);
    let [from, to] = ENDPOINT_ATTRIBUTES.map(|(v4, v6, port)| {
        let address = ip.address(v4).or(ip.address(v6))?;
        Some(SocketAddr::new(address, u16::from_be(proto.number(port)?)))
    });
    Some(Direction { from: from?, to: to? })
}
