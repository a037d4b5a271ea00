//! Sorts the packets for one address into the kinds that are judged, and stopped, together.

use std::fmt;

use serde::{Deserialize, Serialize};
use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::Proto;

use crate::packets::sample::{ACK, SYN};
use crate::packets::{Sample, Signature};

pub const DNS_PORT: u32 = 53;
/// `Field::IcmpType` of an echo request, in ICMP and in ICMPv6.
const ECHO_REQUESTS: [u32; 2] = [8, 0x100 + 128];
/// IGMP, OSPF, PIM and VRRP. They are unsolicited and rare, but the network breaks without them.
const CONTROL_PROTOCOLS: [u32; 4] = [2, 89, 103, 112];
/// The ports of services that attackers use to multiply their traffic, such as DNS, NTP and SSDP.
const AMPLIFIER_PORTS: [u32; 22] = [
    17, 19, 53, 69, 111, 123, 137, 161, 389, 427, 520, 1434, 1900, 3283, 3702, 5353, 5683, 10001,
    10074, 11211, 32414, 37810,
];
/// A smaller packet would not be worth reflecting.
const AMPLIFIED_BYTES: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vector {
    /// UDP, or TCP's SYNs, at a port that something takes packets at.
    Service {
        proto: u32,
        port: u32,
    },
    /// The same at all other ports.
    ClosedPorts {
        proto: u32,
    },
    /// Large UDP packets from the port of an amplifier, which nobody here has asked for.
    Reflection,
    /// TCP that is no SYN and belongs to no connection.
    StraySegments,
    /// Later fragments whose first fragment was not admitted.
    OrphanFragments,
    Pings,
    /// ICMP that is no ping and is about nothing that was sent.
    UnaskedIcmp,
    OtherProtocols,
    /// All of the above, for an operator's `capacity` or limit.
    Everything,
}

/// Whether the guard looks at this packet at all. Nobody has to answer a multicast or a broadcast.
pub fn is_watched(sample: &Sample) -> bool {
    let first_bits = sample.packet.dst.high >> 32;
    let is_for_many = match sample.is(Packet::IPV4) {
        true => first_bits >> 28 == 0xE || first_bits == u64::from(u32::MAX),
        // A rule would read an address that starts with 64 zero bits as an IPv4 address.
        false => first_bits >> 24 == 0xFF || sample.packet.dst.high == 0,
    };
    sample.is(Packet::IP) && !sample.is(Packet::NEIGHBOR | Packet::MALFORMED) && !is_for_many
}

impl Vector {
    /// Sorts an unsolicited packet. `is_open` says whether its port is known to take packets.
    pub fn of(sample: &Sample, is_open: bool) -> Self {
        let (proto, port) = (sample.packet.proto, sample.packet.dport);
        let by_port = match is_open {
            true => Self::Service { proto, port },
            false => Self::ClosedPorts { proto },
        };
        match sample.value(Field::TcpFlags) {
            _ if sample.is(Packet::LATER_FRAGMENT) => Self::OrphanFragments,
            Some(flags) if flags & (SYN | ACK) == SYN => by_port,
            Some(_) => Self::StraySegments,
            None => match sample.value(Field::IcmpType) {
                Some(kind) if ECHO_REQUESTS.contains(&kind) => Self::Pings,
                Some(_) => Self::UnaskedIcmp,
                None if sample.proto() == Proto::UDP => by_port,
                None => Self::OtherProtocols,
            },
        }
    }

    pub fn is_syns(self) -> bool {
        matches!(self, Self::Service { proto, .. } | Self::ClosedPorts { proto } if proto == Proto::TCP.0)
    }

    /// Peers such as those of NTP use one port at both ends, so their packets do not count.
    pub fn looks_reflected(sample: &Sample) -> bool {
        let Packet { sport, dport, .. } = sample.packet;
        sample.proto() == Proto::UDP
            && AMPLIFIER_PORTS.contains(&sport)
            && sport != dport
            && sample.value(Field::Length) >= Some(AMPLIFIED_BYTES)
    }

    /// The lengths of the packets that look reflected, as a rule writes them.
    pub fn reflected_lengths() -> String {
        format!("{AMPLIFIED_BYTES}-65535")
    }

    /// The matches that every rule against the vector has. They leave out established exchanges.
    pub fn signature(self, destination: Prefix) -> Signature {
        let any = Signature::default().with(Field::Dst, [destination]);
        let unsolicited = any.clone().with(Field::State, ["none", "listening"]);
        let unknown = any.with(Field::State, ["none"]);
        let requests = |proto: u32| {
            let flags = (proto == Proto::TCP.0).then_some("syn,!ack");
            unsolicited.clone().with(Field::Proto, [Proto(proto)]).with(Field::TcpFlags, flags)
        };
        let icmp = if destination.family() == Family::V4 { Proto::ICMP } else { Proto::ICMPV6 };
        match self {
            Self::Service { proto, port } => requests(proto).with(Field::Dport, [port]),
            Self::ClosedPorts { proto } => requests(proto),
            Self::Reflection => requests(Proto::UDP.0),
            Self::StraySegments => {
                unknown.with(Field::Proto, [Proto::TCP]).with(Field::TcpFlags, ["!syn", "ack"])
            }
            Self::OrphanFragments => unknown.with(Field::Fragment, ["later"]),
            Self::Pings => {
                unknown.with(Field::Proto, [icmp]).with(Field::IcmpType, ["echo-request"])
            }
            Self::UnaskedIcmp => {
                // IPv6's neighbour discovery and MLD.
                let link = (icmp == Proto::ICMPV6).then_some("!130-143");
                let others = ["!echo-request"].into_iter().chain(link);
                unknown.with(Field::Proto, [icmp]).with(Field::IcmpType, others)
            }
            Self::OtherProtocols => {
                let usual = [icmp, Proto::TCP, Proto::UDP].into_iter();
                let spared = usual.chain(CONTROL_PROTOCOLS.map(Proto));
                unknown.with(Field::Proto, spared.map(|proto| format!("!{proto}")))
            }
            Self::Everything => unsolicited,
        }
    }
}

/// In words for a report.
impl fmt::Display for Vector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requests = if self.is_syns() { "SYNs" } else { "UDP" };
        match self {
            Self::Service { port, .. } => write!(f, "{requests} at port {port}"),
            Self::ClosedPorts { .. } => write!(f, "{requests} at closed ports"),
            Self::Reflection => f.write_str("reflected UDP"),
            Self::StraySegments => f.write_str("TCP outside any connection"),
            Self::OrphanFragments => f.write_str("fragments without a first one"),
            Self::Pings => f.write_str("pings"),
            Self::UnaskedIcmp => f.write_str("unasked ICMP"),
            Self::OtherProtocols => f.write_str("unused protocols"),
            Self::Everything => f.write_str("all new traffic"),
        }
    }
}

/// Whether a packet of no exchange still has a socket waiting for it.
pub fn has_socket(sample: &Sample) -> bool {
    sample.state == State::Listening
}
