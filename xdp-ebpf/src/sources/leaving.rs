//! What a leaving packet says about its receiver: that it was answered, refused, or is connected.

use xdpd_abi::context::{Address, Packet};
use xdpd_abi::fields::NO_SHORT;
use xdpd_abi::sources::visits::Reply;
use xdpd_abi::sources::{Service, Source, services, traffic};

use super::table::{Table, learns, prove, source_at};
use crate::parse::fields::{Flow, icmp_type, tcp};
use crate::parse::headers::{Ipv4, Ipv6, Ports, SHORT_HEADER, flag, proto};
use crate::sys::barriers::reload;
use crate::sys::buffer::Buffer;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::programs::global_fn;

/// The `[ICMP, ICMPv6]` types of "destination unreachable".
const UNREACHABLE: [u8; 2] = [3, 1];
/// This code of ICMP's "unreachable" only asks for smaller packets.
const FRAGMENTATION_NEEDED: u8 = 4;

#[inline(always)]
pub fn note(frame: &impl Buffer, packet: &Packet, is_from_this_host: impl FnOnce() -> bool) {
    let receiver = source_at(packet, packet.dst);
    let sender = || Service::of(&Table, packet.src, packet.proto, packet.sport);
    let (service, reply) = if packet.is(Packet::TCP) {
        let Some(reply) = of_segment(packet, receiver, is_from_this_host) else { return };
        (sender(), reply)
    } else if packet.is(Packet::ICMP) && !matches!(icmp_type(packet), 0 | 8 | 128 | 129) {
        let Some(service) = refusing_service(frame, packet) else { return };
        (service, Reply::Refusal)
    } else {
        (sender(), Reply::Answer)
    };
    note_reply(receiver.0, service.0, reply as u64);
}

/// Notes a SYN-ACK that no listener of this host has sent.
#[inline(always)]
pub fn note_foreign_listener(syn_ack: &Packet) {
    let service = Service::of(&Table, syn_ack.src, syn_ack.proto, syn_ack.sport);
    services::note_foreign_listener(&Table, service, coarse_nanoseconds());
}

/// Notes a segment, and returns the reply that is left to note in the receiver's visit.
#[inline(always)]
fn of_segment(
    segment: &Packet,
    receiver: Source,
    is_from_this_host: impl FnOnce() -> bool,
) -> Option<Reply> {
    let flags = tcp(segment).flags;
    if flags & flag::RST != 0 {
        return Some(Reply::Refusal);
    }
    if flags & flag::SYN != 0 {
        let acknowledgment = u32::from_be(segment.transport_header[1]).wrapping_add(1);
        traffic::begin_handshake(&Table, receiver, acknowledgment, false);
        return (flags & flag::ACK != 0).then_some(Reply::SynAck);
    }
    // The kernel sends data only after a handshake. A forwarded segment, though, may be forged.
    let has_data = || u64::from(reload(&segment.transport_length)) > tcp(segment).length();
    if note_segment(receiver.0) == 0 && has_data() && is_from_this_host() {
        prove(receiver.0, 1);
    }
    None
}

/// The service that an "unreachable" error is about, from the packet that it quotes.
#[inline(always)]
fn refusing_service(frame: &impl Buffer, error: &Packet) -> Option<Service> {
    let [kind, code, ..] = error.transport_header[0].to_ne_bytes();
    let quote = u64::from(error.transport_offset) + SHORT_HEADER;
    let (address, proto, header) = if error.is(Packet::IPV4) {
        (kind == UNREACHABLE[0] && code != FRAGMENTATION_NEEDED).then_some(())?;
        let ip: Ipv4 = frame.copy(quote)?;
        (Address::v4(ip.dst), ip.proto, u64::from(ip.version_and_length & 15) * 4)
    } else {
        (kind == UNREACHABLE[1]).then_some(())?;
        let ip: Ipv6 = frame.copy(quote)?;
        (Address::v6(ip.dst), ip.next_header, size_of::<Ipv6>() as u64)
    };
    let port = match proto {
        proto::TCP | proto::UDP | proto::SCTP => {
            u16::from_be(frame.copy::<Ports>(quote + header)?.dst).into()
        }
        _ => NO_SHORT,
    };
    Some(Service::of(&Table, address, proto.into(), port))
}

global_fn! {
    fn note_reply as xdpd_note_reply(source, service, reply) {
        let reply = match reply {
            _ if !learns() => return 0,
            reply if reply == Reply::Answer as u64 => Reply::Answer,
            reply if reply == Reply::SynAck as u64 => Reply::SynAck,
            _ => Reply::Refusal,
        };
        traffic::note_reply(&Table, (Source(source), Service(service)), coarse_nanoseconds(), reply);
        0
    }
}

global_fn! {
    /// Returns zero if the receiver is not proved yet.
    fn note_segment as xdpd_note_segment(source) {
        (!learns() || traffic::note_segment(&Table, Source(source), coarse_nanoseconds())).into()
    }
}
