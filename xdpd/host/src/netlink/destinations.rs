//! Lists the destination prefixes of the kernel's routes and routing rules.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use libc::{
    AF_INET, AF_INET6, RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_MULTIPATH, RTA_OIF, RTA_PRIORITY,
    RTA_TABLE, RTM_F_CLONED, RTM_GETROUTE, RTM_GETRULE, RTN_LOCAL, RTN_MULTICAST, RTN_UNICAST,
};
use netlink_sys::protocols::NETLINK_ROUTE;
use xdpd_lists::{Family, Prefix};

use super::socket::{Attributes, Socket};

/// An `rtmsg` or a `fib_rule_hdr` of zeros, which asks for every family. Routes and rules keep the
/// family, the prefix length and the destination in the same places, so `parse` reads both.
const HEADER: [u8; 12] = [0; 12];
const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTA_NH_ID: u16 = 30;
/// A route without any of these leads straight to the destination.
const NEXT_HOP_ATTRIBUTES: [u16; 4] = [RTA_GATEWAY, RTA_VIA, RTA_MULTIPATH, RTA_NH_ID];
/// Selectors that can route two connections from one client to one port differently: `FRA_FWMARK`,
/// `FRA_FWMASK`, `FRA_DPORT_RANGE`, `FRA_DSCP` and `FRA_FLOWLABEL`.
const PER_CONNECTION_ATTRIBUTES: [u16; 5] = [10, 16, 24, 25, 26];
/// A gateway-less route to a shorter prefix is no subnet, but leads to a tunnel or to proxy ARP.
const MIN_SUBNET_LENGTH: u8 = 8;
const HASHER: BuildHasherDefault<DefaultHasher> = BuildHasherDefault::new();

/// What one route or rule applies to.
pub struct Destination {
    pub prefix: Prefix,
    /// The addresses in the prefix are neighbours, reached without a gateway.
    pub is_on_link: bool,
    /// True for a rule, and for a route with encapsulation or metrics such as `mtu` and `advmss`.
    pub is_special: bool,
    /// True for a rule that also selects by a property of the connection, such as its mark.
    pub is_per_connection: bool,
    /// A hash of the prefix, and of everything in the route that can change how a packet leaves.
    pub hash: u64,
}

/// Calls `take` for each route and rule. With a full Internet routing table this takes seconds.
pub fn read_all(mut take: impl FnMut(Destination)) -> io::Result<()> {
    let socket = Socket::open(NETLINK_ROUTE)?;
    let mut dump = |kind, read: fn(&[u8]) -> Option<Destination>| {
        socket.dump_each(kind, &HEADER, |message| read(message).into_iter().for_each(&mut take))
    };
    dump(RTM_GETROUTE, of_route)?;
    match dump(RTM_GETRULE, of_rule) {
        // The kernel was built without policy routing.
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(()),
        dumped => dumped,
    }
}

fn of_route(message: &[u8]) -> Option<Destination> {
    let &[_, _, _, _, _, _, _, kind, flags @ ..] = message.first_chunk::<12>()?;
    let is_cached = u32::from_ne_bytes(flags) & RTM_F_CLONED != 0;
    if is_cached || (RTN_LOCAL..=RTN_MULTICAST).contains(&kind) {
        return None;
    }
    let (prefix, route) = parse(message)?;
    let has = |attribute: u16| route.bytes(attribute).is_some();
    let details = [RTA_TABLE, RTA_PRIORITY, RTA_OIF, RTA_METRICS, RTA_ENCAP];
    let details = details.map(|attribute| route.bytes(attribute));
    let next_hops = NEXT_HOP_ATTRIBUTES.map(|attribute| route.bytes(attribute));
    Some(Destination {
        prefix,
        is_on_link: kind == RTN_UNICAST
            && prefix.length() >= MIN_SUBNET_LENGTH
            && next_hops == [None; 4],
        is_per_connection: false,
        is_special: has(RTA_METRICS) || has(RTA_ENCAP),
        hash: HASHER.hash_one((prefix, kind, details, next_hops)),
    })
}

fn of_rule(message: &[u8]) -> Option<Destination> {
    let (&[_, _, _, tos], (prefix, rule)) = (message.first_chunk()?, parse(message)?);
    let has = |attribute: u16| rule.bytes(attribute).is_some();
    let is_per_connection = tos != 0 || PER_CONNECTION_ATTRIBUTES.into_iter().any(has);
    (prefix.length() != 0 || is_per_connection).then(|| Destination {
        prefix,
        is_on_link: false,
        is_special: true,
        is_per_connection,
        hash: HASHER.hash_one(message),
    })
}

fn parse(message: &[u8]) -> Option<(Prefix, Attributes<'_>)> {
    let &[family, length] = message.first_chunk()?;
    let attributes = Attributes::after_header(HEADER.len(), message).ok()?;
    let (family, bits) = match family.into() {
        AF_INET => {
            (Family::V4, u128::from(attributes.number(RTA_DST).map_or(0, u32::from_be)) << 96)
        }
        AF_INET6 => (Family::V6, attributes.number(RTA_DST).map_or(0, u128::from_be)),
        _ => return None,
    };
    Some((Prefix::from_bits(family, bits, length), attributes))
}
