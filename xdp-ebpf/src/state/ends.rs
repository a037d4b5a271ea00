//! Takes a packet to the flow that it belongs to.

use xdpd_abi::context::Packet;
use xdpd_abi::flows::Ends;

use crate::parse::fields::{Flow, icmp_type};
use crate::parse::headers::proto;

/// ICMP's types, and then those of ICMPv6.
const ECHO_REQUEST: [u8; 2] = [8, 128];
const ECHO_REPLY: [u8; 2] = [0, 129];

/// `None` for any ICMP but the answer to a ping.
#[inline(always)]
pub fn of_arriving(packet: &Packet) -> Option<Ends> {
    let (remote_port, local_port) = ports(packet, ECHO_REPLY)?;
    Some(Ends { local_port, remote_port, ..between(packet, true) })
}

/// `None` for any ICMP but a ping.
#[inline(always)]
pub fn of_leaving(packet: &Packet) -> Option<Ends> {
    let (local_port, remote_port) = ports(packet, ECHO_REQUEST)?;
    Some(Ends { local_port, remote_port, ..between(packet, false) })
}

/// The identifier stands in for the ports.
#[inline(always)]
pub fn of_datagram(fragment: &Packet) -> Ends {
    let (local_port, remote_port) =
        (fragment.fragment_id as u16, (fragment.fragment_id >> 16) as u16);
    // In IPv6, more headers may follow the fragment header of the first fragment.
    let proto = if fragment.is(Packet::IPV4) { fragment.proto as u8 } else { 0 };
    Ends { local_port, remote_port, proto, ..between(fragment, true) }
}

#[inline(always)]
fn between(packet: &Packet, is_arriving: bool) -> Ends {
    let (local, remote) =
        if is_arriving { (packet.dst, packet.src) } else { (packet.src, packet.dst) };
    let (proto, is_ipv6) = (packet.proto as u8, packet.traits & Packet::IPV6 != 0);
    Ends { local, remote, local_port: 0, remote_port: 0, proto, is_ipv6 }
}

/// Zeros for a protocol that has none.
#[inline(always)]
fn ports(packet: &Packet, [echo, echo_v6]: [u8; 2]) -> Option<(u16, u16)> {
    if !packet.is(Packet::ICMP) {
        return Some((packet.sport as u16, packet.dport as u16));
    }
    let wanted = if packet.proto == proto::ICMP.into() { echo } else { echo_v6 };
    let identifier = u16::from_be(packet.transport_header[1] as u16);
    (icmp_type(packet) == wanted).then_some((identifier, identifier))
}
