//! The reply of the action `reject`: a reset for TCP, and otherwise an ICMP port-unreachable.

use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::QUOTED_BYTES;

use super::common::{is_unicast, tcp_header};
use crate::parse::fields::{Flow, icmp_type, tcp};
use crate::parse::headers::{flag, proto};
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;

/// The type and the code.
const PORT_UNREACHABLE: [u8; 2] = [3, 3];
const PORT_UNREACHABLE_V6: [u8; 2] = [1, 4];
const RESET_LENGTH: u32 = 20;
const ICMP_HEADER: u32 = 8;

/// Follows RFC 1122 and RFC 4443: an error gets no reply, so that two hosts cannot loop.
#[inline(always)]
pub fn may_reject(frame: &Frame, packet: &Packet) -> bool {
    let is_error = match packet.proto as u8 {
        proto::TCP => tcp(packet).flags & flag::RST != 0,
        proto::ICMP => !matches!(icmp_type(packet), 0 | 8 | 13..=18),
        proto::ICMPV6 => matches!(icmp_type(packet), ..128 | 137),
        _ => false,
    };
    packet.is(Packet::IP)
        && !packet.is(Packet::LATER_FRAGMENT)
        && !is_error
        && is_unicast(frame, packet)
}

global_fn! {
    /// Writes the reset or the ICMP error to `inspection.reply`. Returns its length, or zero.
    pub fn write as xdpd_rejection(frame: &Frame, context: &mut Context) {
        if !on!(uses.rejects) {
            return 0;
        }
        let Context { packet, inspection, .. } = context;
        if packet.is(Packet::TCP) {
            let [a, b, c, d, ..] = &mut inspection.reply;
            [*a, *b, *c, *d] = reset(packet);
            return RESET_LENGTH;
        }
        let [header, _, quote @ ..] = &mut inspection.reply;
        let [kind, code] = if packet.is(Packet::IPV4) { PORT_UNREACHABLE } else { PORT_UNREACHABLE_V6 };
        *header = u32::from_ne_bytes([kind, code, 0, 0]);
        let start = packet.network_offset.into();
        let end = packet.transport_offset + u32::from(packet.transport_length);
        let length = end.wrapping_sub(start).min(QUOTED_BYTES as u32);
        if frame.copy_into(start.into(), quote, length.into()) { ICMP_HEADER + length } else { 0 }
    }
}

/// A reset with the sequence numbers that its receiver will accept (RFC 9293, 3.10.7.1).
#[inline(always)]
fn reset(packet: &Packet) -> [u32; 4] {
    let (segment, [_, sequence, acknowledged, _]) =
        (tcp(packet), packet.transport_header.map(u32::from_be));
    if segment.flags & flag::ACK != 0 {
        return tcp_header(packet, [acknowledged, 0], flag::RST, 0, RESET_LENGTH);
    }
    let data = u32::from(packet.transport_length).wrapping_sub(segment.length() as u32);
    let control = u32::from(segment.flags & flag::FIN) + u32::from(segment.flags & flag::SYN != 0);
    let next = sequence.wrapping_add(data).wrapping_add(control);
    tcp_header(packet, [0, next], flag::RST | flag::ACK, 0, RESET_LENGTH)
}
