//! Finds the `state` of an arriving packet, and updates the flow table for later packets.

use aya_ebpf::bindings::{BPF_TCP_NEW_SYN_RECV, BPF_TCP_SYN_SENT};
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::fields::Field;
use xdpd_abi::flows::{Endpoints, Key, Kind, Phase};
use xdpd_abi::inspection::State;
use xdpd_abi::sources::filter;
use xdpd_abi::tables::Selector;

use super::sockets::{self, CONNECTED, LISTENING, Seek, is_forwarded};
use super::table::{self, find, insert};
use super::{connection, endpoints};
use crate::parse::fields::{Flow, icmp_type, tcp};
use crate::parse::headers::{SHORT_HEADER, ether, flag, proto};
use crate::parse::tunnel;
use crate::sources::table::{Table, learns, prove, source_at};
use crate::sys::barriers::reload;
use crate::sys::buffer::Buffer;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;

/// Defines a global function whose body is loaded only if some rule matches on `state`.
macro_rules! with_state {
    ($(#[$doc:meta])* $visibility:vis fn $name:ident as $symbol:ident($frame:ident, $context:ident $(, $number:ident)*) $body:block) => {
        global_fn! {
            $(#[$doc])*
            $visibility fn $name as $symbol($frame: &Frame, $context: &mut Context $(, $number)*) {
                if !on!(uses.fields[Field::State as usize]) {
                    return 0;
                }
                $body
            }
        }
    };
}

/// Returns the packet's [`State`] as a number, cached in the trace. Zero if the frame is not IP.
#[inline(always)]
pub fn of(frame: &Frame, context: &mut Context) -> u32 {
    let packet = &context.packet;
    if reload(&context.trace.state) == 0 && packet.is(Packet::IP) {
        context.trace.state = if on!(test_run.on) && context.inspection.assumed_state != 0 {
            context.inspection.assumed_state
        } else if packet.is(Packet::TCP) {
            of_segment(frame, context)
        } else if packet.is(Packet::ICMP) && is_error(packet) {
            parse_quote(frame, context);
            of_error(frame, context)
        } else {
            of_datagram(frame, context)
        } as u8;
    }
    reload(&context.trace.state).into()
}

/// Whether anything distinguishes `listening` from `none`. If not, the extra lookups are skipped.
#[inline(always)]
fn wants_listening(context: &Context) -> bool {
    on!(uses.listening)
        || on!(test_run.on)
        || context.selector & (Selector::OBSERVED | Selector::PICKED) != 0
}

#[inline(always)]
fn is_error(packet: &Packet) -> bool {
    match packet.is(Packet::IPV4) {
        true => packet.proto == proto::ICMP.into() && matches!(icmp_type(packet), 3 | 11 | 12),
        false => packet.proto == proto::ICMPV6.into() && matches!(icmp_type(packet), 1..=4),
    }
}

#[inline(always)]
pub(super) fn flow_key(packet: &Packet) -> Option<Key> {
    endpoints::of_arriving(packet).map(|endpoints| table::key(Kind::Flow, &endpoints))
}

#[inline(always)]
fn datagram_key(fragment: &Packet) -> Key {
    table::key(Kind::Datagram, &endpoints::of_datagram(fragment))
}

/// Most TCP segments belong to an established socket, and need no call of a global function.
#[inline(always)]
fn of_segment(frame: &Frame, context: &mut Context) -> u32 {
    let socket = sockets::state_of(frame, context, Seek::Receiver);
    if socket == CONNECTED && tcp(&context.packet).flags & (flag::SYN | flag::RST) == 0 {
        return State::Established as u32;
    }
    of_other_segment(frame, context, socket.into())
}

with_state! {
    fn of_other_segment as xdpd_tcp_state(frame, context, socket) {
        let (socket, flags) = (socket as u32, tcp(&context.packet).flags & flag::CONTROL);
        if flags & (flag::SYN | flag::ACK) == flag::SYN {
            return of_syn(frame, context, socket, flags) as u32;
        }
        let is_half_open = socket == BPF_TCP_NEW_SYN_RECV;
        if is_half_open && flags != flag::RST && has_wrong_ack(frame, context) != 0 {
            return State::Unknown as u32;
        }
        // A socket that is bound to a device also has a flow entry, which a reset must end.
        let has_socket = socket != 0 && socket != LISTENING;
        if has_socket && flags & flag::RST == 0 {
            return State::Established as u32;
        }
        let Some(key) = flow_key(&context.packet) else { return State::Unknown as u32 };
        if connection::note_arriving(&context.packet, key, table::now()) || has_socket {
            return State::Established as u32;
        }
        let is_acknowledgment = flags & !flag::FIN == flag::ACK;
        if is_acknowledgment && answers_syn_ack(frame, context, key.0) != 0 {
            return State::Established as u32;
        }
        let may_end_handshake = socket == LISTENING && is_acknowledgment;
        let is_accepted =
            may_end_handshake && wants_listening(context) && has_cookie(frame, context) != 0;
        (if is_accepted { State::Listening } else { State::Unknown }) as u32
    }
}

with_state! {
    /// Whether a segment for a half-open connection fails to acknowledge the SYN-ACK. Without this
    /// check, one forged SYN would make a whole flood on the same ports `established`.
    fn has_wrong_ack as xdpd_is_blind(frame, context) {
        let socket = sockets::find(frame, context, Seek::Receiver);
        let half_open = socket.filter(|socket| socket.state() == BPF_TCP_NEW_SYN_RECV);
        let scratch = &mut context.inspection.socket;
        let sent = half_open.and_then(|socket| socket.sent_sequence(scratch));
        let acknowledged = u32::from_be(context.packet.transport_header[2]);
        sent.is_some_and(|sent| sent.wrapping_add(1) != acknowledged).into()
    }
}

/// Whether the packet is the ACK that completes a handshake. This also looks up its state.
#[inline(always)]
pub fn ends_handshake(frame: &Frame, context: &mut Context) -> bool {
    let state = of(frame, context);
    context.packet.is(Packet::TCP)
        && tcp(&context.packet).flags & (flag::SYN | flag::RST) == 0
        && (state == State::Listening as u32
            || state == State::Established as u32
                && sockets::state_of(frame, context, Seek::Receiver) == BPF_TCP_NEW_SYN_RECV)
}

/// A SYN is `established` only in a simultaneous open, not if it is resent or reuses old ports.
#[inline(always)]
fn of_syn(frame: &Frame, context: &mut Context, socket: u32, flags: u8) -> State {
    if socket == BPF_TCP_SYN_SENT {
        return State::Established;
    }
    if !wants_listening(context) {
        return State::Unknown;
    }
    let has_listener = socket == LISTENING
        || socket != 0 && sockets::state_of(frame, context, Seek::Listener) == LISTENING;
    let is_accepted = flags == flag::SYN && has_listener && is_forwarded(frame, context) == 0;
    if is_accepted { State::Listening } else { State::Unknown }
}

with_state! {
    /// Whether a segment acknowledges the SYN-ACK of a listener that XDP cannot find. If it does,
    /// this adds the connection, whose key is `flow`, as open.
    fn answers_syn_ack as xdpd_answers_syn_ack(_frame, context, flow) {
        let (segment, flow, now) = (&context.packet, Key(flow), table::now());
        let key = flow.of_syn_ack(connection::acknowledgment_number(segment));
        let Some(syn_ack) = find(key, now) else { return 0 };
        let local_port = reload(&segment.dport) as u16;
        connection::open(flow, local_port, now, || connection::after_arriving(segment));
        // If the line was full, the connection got no entry, so keep the SYN-ACK's entry.
        if find(flow, now).is_some() {
            syn_ack.update(syn_ack.status.with_phase(Phase::Expired), now);
        }
        1
    }
}

with_state! {
    /// Whether an ACK has a valid SYN cookie. Only the client's first segment has it, and the next
    /// may arrive before the socket exists, so the connection is remembered briefly.
    fn has_cookie as xdpd_check_cookie(frame, context) {
        let Some(key) = flow_key(&context.packet).map(|key| key.as_kind(Kind::Handshake)) else {
            return 0;
        };
        let Some(listener) = sockets::find(frame, context, Seek::Receiver) else { return 0 };
        // The kernel may have made the socket since the caller's lookup.
        let is_valid = listener.state() != LISTENING
            || sockets::handshake(frame, context, |_| {}).is_some_and(|ack| listener.accepts_cookie(&ack));
        drop(listener);
        if is_valid {
            insert(key, Phase::Brief, 0, table::now());
        }
        (is_valid || find(key, table::now()).is_some()).into()
    }
}

with_state! {
    fn of_datagram as xdpd_datagram_state(frame, context) {
        let (packet, now) = (&context.packet, table::now());
        if packet.is(Packet::LATER_FRAGMENT) {
            let is_known = find(datagram_key(packet), now).is_some();
            return (if is_known { State::Related } else { State::Unknown }) as u32;
        }
        if let Some(flow) = flow_key(packet).and_then(|key| find(key, now)) {
            if flow.update(flow.status.with_phase(Phase::Answered), now) && learns() {
                let source = source_at(packet, packet.src);
                filter::add(&Table, source);
                prove(source.0, 0);
            }
            return State::Established as u32;
        }
        if reload(&packet.proto) != proto::UDP.into() {
            return State::Unknown as u32;
        }
        (match sockets::state_of(frame, context, Seek::Receiver) {
            CONNECTED => State::Established,
            0 => State::Unknown,
            _ if !wants_listening(context) => State::Unknown,
            _ if is_multicast_or_broadcast(&context.packet) => State::Listening,
            _ if is_forwarded(frame, context) == 0 => State::Listening,
            _ => State::Unknown,
        }) as u32
    }
}

/// The kernel delivers multicast and 255.255.255.255 without a route lookup. In a lookup they would
/// match the default route and seem forwarded. A subnet's broadcast address has a local route.
#[inline(always)]
fn is_multicast_or_broadcast(packet: &Packet) -> bool {
    let first_bits = reload(&packet.dst.high) >> 32;
    match packet.is(Packet::IPV4) {
        true => first_bits >> 28 == 0xE || first_bits == u32::MAX.into(),
        false => first_bits >> 24 == 0xFF,
    }
}

/// Parses the packet that an ICMP error quotes. It is truncated, so any length is allowed.
#[inline(always)]
fn parse_quote(frame: &Frame, context: &mut Context) {
    let Context { packet, inner, .. } = context;
    let ether_type = if packet.is(Packet::IPV4) { ether::IPV4 } else { ether::IPV6 };
    inner.frame_length = u32::MAX;
    let quote = packet.transport_offset + SHORT_HEADER as u32;
    tunnel::parse(frame, inner, quote.into(), ether_type.into());
}

with_state! {
    fn of_error as xdpd_error_state(frame, context) {
        let is_related = quotes_known_flow(frame, context).unwrap_or(false);
        (if is_related { State::Related } else { State::Unknown }) as u32
    }
}

#[inline(always)]
fn quotes_known_flow(frame: &Frame, context: &mut Context) -> Option<bool> {
    let Context { packet, inner, .. } = context;
    let end = packet.transport_offset + u32::from(packet.transport_length);
    // A valid error goes to the quoted packet's source, and has 8 bytes of its transport header.
    if inner.src != packet.dst
        || inner.is(Packet::LATER_FRAGMENT)
        || inner.transport_offset + 8 > end
    {
        return None;
    }
    if inner.proto == proto::TCP.into() {
        let ports = u32::from_be(frame.copy(inner.transport_offset.into())?);
        (inner.sport, inner.dport) = (ports >> 16, ports & 0xFFFF);
    }
    let (key, now) = (table::key(Kind::Flow, &endpoints::of_leaving(inner)?), table::now());
    // Errors about a local service's replies count too, or path MTU discovery would fail.
    if find(key, now).is_some() || find(key.as_kind(Kind::Request), now).is_some() {
        return Some(true);
    }
    let kind = reload(&inner.proto) as u8;
    (kind == proto::TCP || kind == proto::UDP).then_some(())?;
    let socket = sockets::state_of(frame, context, Seek::Sender);
    let is_tcp = reload(&context.inner.proto) == proto::TCP.into();
    Some(socket == CONNECTED || is_tcp && socket != 0 && socket != LISTENING)
}

/// Records an admitted datagram that begins an exchange, so that the host's reply creates no flow.
#[inline(always)]
pub fn note_request(frame: &Frame, context: &mut Context) {
    let state = context.trace.state;
    if (state == State::Unknown as u8 || state == State::Listening as u8)
        && !context.packet.is(Packet::TCP | Packet::ICMP | Packet::LATER_FRAGMENT)
        // Where sources are learned, `note_udp` records all UDP.
        && !(on!(uses.sources) && context.packet.proto == proto::UDP.into())
    {
        note_datagram_request(frame, context);
    }
}

with_state! {
    fn note_datagram_request as xdpd_note_request(_frame, context) {
        if let Some(key) = flow_key(&context.packet) {
            add_request(&context.packet, key, table::now());
        }
        0
    }
}

/// Returns whether the table had the request already.
#[inline(always)]
pub(super) fn add_request(packet: &Packet, flow: Key, now: u64) -> bool {
    let key = flow.as_kind(Kind::Request);
    let request = find(key, now);
    match &request {
        Some(request) => request.refresh(now),
        None => insert(key, Phase::Unanswered, reload(&packet.dport) as u16, now),
    }
    request.is_some()
}

/// Whether the host has recently answered anyone from the datagram's destination port.
#[inline(always)]
pub fn is_served(packet: &Packet) -> bool {
    let service = |endpoints: Endpoints| table::key(Kind::Service, &endpoints.with_any_client());
    endpoints::of_arriving(packet)
        .is_some_and(|endpoints| find(service(endpoints), table::now()).is_some())
}

global_fn! {
    /// Records a first fragment. The datagram's later fragments are `related` if its most recent
    /// first fragment was admitted.
    pub fn note_datagram as xdpd_note_datagram(_frame: &Frame, context: &mut Context, is_admitted) {
        if on!(uses.fields[Field::State as usize]) && !context.packet.is(Packet::MALFORMED) {
            let (key, now) = (datagram_key(&context.packet), table::now());
            if is_admitted != 0 {
                insert(key, Phase::Brief, 0, now);
                if learns() {
                    filter::add(&Table, source_at(&context.packet, context.packet.src));
                }
            } else if let Some(datagram) = find(key, now) {
                datagram.update(datagram.status.with_phase(Phase::Expired), now);
            }
        }
        0
    }
}
