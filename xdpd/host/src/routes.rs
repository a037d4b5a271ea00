//! Follows the routes that are local, or have an `mtu` of their own.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use libc::{
    AF_INET, RTA_DST, RTA_METRICS, RTA_OIF, RTM_DELROUTE, RTM_F_CLONED, RTM_GETROUTE, RTN_LOCAL,
    RTN_MULTICAST, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE,
};
use netlink_packet_core::NetlinkBuffer;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::netlink::{Attributes, Socket};

/// An `rtmsg`, which with zeros asks for every family.
const HEADER: [u8; 12] = [0; 12];
const RTAX_MTU: u16 = 2;

pub enum Route {
    /// The device is absent for a route with several next hops.
    WithMtu { device: Option<u32>, mtu: u32 },
    /// The first and the last of some IPv4 addresses that the kernel refuses as a source.
    Local(u32, u32),
}

impl Route {
    fn of(message: &[u8]) -> Option<Self> {
        let &[family, length, _, _, _, _, _, kind, flags @ ..] = message.first_chunk::<12>()?;
        // A path's MTU, which a lookup heeds by itself.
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

/// With a full table that takes seconds.
pub fn read_all(mut take: impl FnMut(Route)) -> io::Result<()> {
    let take = |route: &[u8]| Route::of(route).into_iter().for_each(&mut take);
    Socket::open(NETLINK_ROUTE)?.dump_each(RTM_GETROUTE, &HEADER, take).map(drop)
}

pub enum Change {
    None,
    Added(Route),
    /// One was removed, or news was lost.
    Unknown,
}

pub struct RouteNews(netlink_sys::Socket);

impl RouteNews {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = netlink_sys::Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        [RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_ROUTE]
            .iter()
            .try_for_each(|&it| socket.add_membership(it))?;
        Ok(Self(socket))
    }

    /// Also hears of the routing rules.
    pub fn subscribe_with_rules() -> io::Result<Self> {
        let news = Self::subscribe()?;
        for group in [RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_RULE] {
            news.0.add_membership(group)?;
        }
        Ok(news)
    }

    /// Waits at most so long for any change, and discards the messages that have come.
    pub fn has_any(&self, patience: Duration) -> bool {
        let has_news = self.is_readable(patience);
        // After a flood of news, the next call takes what is left of it.
        for _ in (0..4096).take_while(|_| has_news && self.is_readable(Duration::ZERO)) {
            // An error means that news was lost, which is news as well.
            let _ = self.0.recv_from_full();
        }
        has_news
    }

    fn is_readable(&self, patience: Duration) -> bool {
        let patience = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], patience) == Ok(1)
    }

    /// Waits for one message, at most so long.
    pub fn next(&self, patience: Duration) -> Change {
        if !self.is_readable(patience) {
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
