//! What the guard needs to know about the host, beyond the packets.

use std::ops::Add;

use xdpd_lists::Prefix;
use xdpd_policy::Proto;

use crate::packets::Sample;

pub trait Host {
    /// Whether the packets that pass for this address go to this host's own network stack.
    fn is_own(&self, address: Prefix) -> bool;
    /// Whether NAT, IPVS or forwarding might take a packet for a port that has no socket.
    fn may_redirect(&self) -> bool;
    /// Whether IPVS has services. It counts what it takes nowhere, and answers may bypass it.
    fn has_ipvs(&self) -> bool;
    /// Whether the routes lead an answer to this packet out of an interface that xdpd watches.
    fn sees_answers(&self, sample: &Sample) -> bool;
    /// The sockets that any client can send to, or `None` if they cannot be listed.
    fn servers(&self) -> Option<&[Server]>;
}

/// A TCP listener, or a UDP socket that is not connected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Server {
    pub proto: Proto,
    /// `None` for a socket that is bound to all addresses.
    pub address: Option<Prefix>,
    pub port: u32,
    /// The packets that it has dropped since the previous step, because its buffer was full.
    pub drops: u64,
    /// Whether a listener has as many connections waiting to be accepted as it may.
    pub is_queue_full: bool,
}

impl Server {
    pub fn serves(&self, address: Prefix, proto: Proto) -> bool {
        self.proto == proto && self.address.is_none_or(|own| own == address)
    }
}

/// What the whole network stack has done with packets since the previous step.
#[derive(Clone, Copy, Debug, Default)]
pub struct StackCounts {
    pub udp_without_socket: f64,
    /// UDP that has reached a socket, and any packet that was forwarded.
    pub taken: f64,
    pub unknown_protocol: f64,
}

impl Add for StackCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            udp_without_socket: self.udp_without_socket + other.udp_without_socket,
            taken: self.taken + other.taken,
            unknown_protocol: self.unknown_protocol + other.unknown_protocol,
        }
    }
}
