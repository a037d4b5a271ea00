//! Extracts a flow's endpoints from a packet.

use xdpd_abi::context::Packet;
use xdpd_abi::flows::Endpoints;

use crate::parse::fields::{Flow, icmp_type};
use crate::parse::headers::proto;

/// The `[ICMP, ICMPv6]` types.
const ECHO_REQUEST: [u8; 2] = [8, 128];
const ECHO_REPLY: [u8; 2] = [0, 129];

/// Returns `None` for any ICMP message but an echo reply.
#[inline(always)]
pub fn of_arriving(packet: &Packet) -> Option<Endpoints> {
    let (remote_port, local_port) = ports(packet, ECHO_REPLY)?;
    Some(Endpoints { local_port, remote_port, ..between(packet, true) })
}

/// Returns `None` for any ICMP message but an echo request.
#[inline(always)]
pub fn of_leaving(packet: &Packet) -> Option<Endpoints> {
    let (local_port, remote_port) = ports(packet, ECHO_REQUEST)?;
    Some(Endpoints { local_port, remote_port, ..between(packet, false) })
}

/// Identifies a fragmented datagram. The fragment id takes the place of the ports.
#[inline(always)]
pub fn of_datagram(fragment: &Packet) -> Endpoints {
    let (local_port, remote_port) =
        (fragment.fragment_id as u16, (fragment.fragment_id >> 16) as u16);
    // In IPv6, the first fragment may have more extension headers, and so another `proto`.
    let proto = if fragment.is(Packet::IPV4) { fragment.proto as u8 } else { 0 };
    Endpoints { local_port, remote_port, proto, ..between(fragment, true) }
}

#[inline(always)]
fn between(packet: &Packet, is_arriving: bool) -> Endpoints {
    let (local, remote) =
        if is_arriving { (packet.dst, packet.src) } else { (packet.src, packet.dst) };
    let (proto, is_ipv6) = (packet.proto as u8, packet.traits & Packet::IPV6 != 0);
    Endpoints { local, remote, local_port: 0, remote_port: 0, proto, is_ipv6 }
}

/// The source and destination ports. They are zero for a protocol without ports.
#[inline(always)]
fn ports(packet: &Packet, [echo, echo_v6]: [u8; 2]) -> Option<(u16, u16)> {
    if !packet.is(Packet::ICMP) {
        return Some((packet.sport as u16, packet.dport as u16));
    }
    let wanted = if packet.proto == proto::ICMP.into() { echo } else { echo_v6 };
    let identifier = u16::from_be(packet.transport_header[1] as u16);
    (icmp_type(packet) == wanted).then_some((identifier, identifier))
}
