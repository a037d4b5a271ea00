//! Reads and watches the local routes, and the routes that have an `mtu` of their own.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use libc::{
    AF_INET, RTA_DST, RTA_METRICS, RTA_OIF, RTM_DELROUTE, RTM_F_CLONED, RTM_GETROUTE, RTN_LOCAL,
    RTN_MULTICAST, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE,
};
use netlink_packet_core::{DefaultNla, NetlinkBuffer};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::socket::{Attributes, Socket, encode, subscribe};

/// An `rtmsg` of zeros, which asks for every family.
const HEADER: [u8; 12] = [0; 12];
const RTAX_MTU: u16 = 2;
const ROUTE_GROUPS: [u32; 2] = [RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_ROUTE];
const RULE_GROUPS: [u32; 2] = [RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_RULE];

pub enum Route {
    /// `device` is `None` for a route with several next hops.
    WithMtu { device: Option<u32>, mtu: u32 },
    /// The first and last address of a local IPv4 range, which the kernel refuses as a source.
    Local(u32, u32),
}

impl Route {
    fn of(message: &[u8]) -> Option<Self> {
        let &[family, length, _, _, _, _, _, kind, flags @ ..] = message.first_chunk::<12>()?;
        // Skip cached path MTUs, because a FIB lookup already takes them into account.
        if u32::from_ne_bytes(flags) & RTM_F_CLONED != 0 {
            return None;
        }
        let route = Attributes::after_header(HEADER.len(), message).ok()?;
        if i32::from(family) == AF_INET && (RTN_LOCAL..=RTN_MULTICAST).contains(&kind) {
            let first = u32::from_be(route.number(RTA_DST).unwrap_or(0));
            return Some(Self::Local(first, first | u32::MAX.unbounded_shr(length.into())));
        }
        let mtu = route.nested(RTA_METRICS).ok()?.number(RTAX_MTU)?;
        Some(Self::WithMtu { device: route.number(RTA_OIF), mtu })
    }
}

/// Calls `take` for each [`Route`]. With a full Internet routing table this takes seconds.
pub fn read_all(mut take: impl FnMut(Route)) -> io::Result<()> {
    let take = |route: &[u8]| Route::of(route).into_iter().for_each(&mut take);
    Socket::open(NETLINK_ROUTE)?.dump_each(RTM_GETROUTE, &HEADER, take)
}

/// The index of the device by which a packet would leave for `remote`, maybe from this host's
/// address `own`. `None` if there is no route.
pub fn device_towards(remote: IpAddr, own: Option<IpAddr>) -> Option<u32> {
    let (family, length) = if remote.is_ipv4() { (AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut request = HEADER.to_vec();
    request[..3].copy_from_slice(&[family as u8, length, own.map_or(0, |_| length)]);
    for (kind, address) in
        [(RTA_DST, remote)].into_iter().chain(own.map(|own| (libc::RTA_SRC, own)))
    {
        let bytes = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        request.extend(encode(&DefaultNla::new(kind, bytes)));
    }
    let replies = Socket::open(NETLINK_ROUTE).ok()?.request(RTM_GETROUTE, &request).ok()?;
    Attributes::after_header(HEADER.len(), replies.first()?).ok()?.number(RTA_OIF)
}

pub enum Change {
    None,
    Added(Route),
    /// A route was removed or a notification was lost, so all routes must be read again.
    Unknown,
}

pub struct RouteNews(netlink_sys::Socket);

impl RouteNews {
    pub fn subscribe() -> io::Result<Self> {
        subscribe(&ROUTE_GROUPS).map(Self)
    }

    pub fn subscribe_with_rules() -> io::Result<Self> {
        subscribe(&[ROUTE_GROUPS, RULE_GROUPS].concat()).map(Self)
    }

    /// Waits up to `timeout`, and returns whether anything changed. Discards the notifications.
    pub fn has_any(&self, timeout: Duration) -> bool {
        let has_news = self.is_readable(timeout);
        // The loop is bounded. After a flood of notifications, the next call discards the rest.
        for _ in (0..4096).take_while(|_| has_news && self.is_readable(Duration::ZERO)) {
            // An error means that notifications were lost, which also counts as a change.
            let _ = self.0.recv_from_full();
        }
        has_news
    }

    fn is_readable(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }

    /// Waits up to `timeout` for one notification.
    pub fn next(&self, timeout: Duration) -> Change {
        if !self.is_readable(timeout) {
            return Change::None;
        }
        let Ok((datagram, _)) = self.0.recv_from_full() else { return Change::Unknown };
        let Ok(message) = NetlinkBuffer::new_checked(&datagram) else { return Change::Unknown };
        match Route::of(message.payload()) {
            None => Change::None,
            Some(_) if message.message_type() == RTM_DELROUTE => Change::Unknown,
            Some(route) => Change::Added(route),
        }
    }
}
