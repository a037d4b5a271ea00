//! Records the flows that leave: in a TC program for what the kernel sends, and in XDP for what
//! xdpd forwards itself.

use aya_ebpf::bindings::BPF_TCP_TIME_WAIT;
use aya_ebpf::programs::TcContext;
use xdpd_abi::context::Packet;
use xdpd_abi::flows::{Endpoints, Key, Kind, Phase};

use super::sockets::{LISTENING, sender_of};
use super::table::{self, find, insert};
use super::{connection, endpoints, return_path};
use crate::parse::fields::{Flow, tcp};
use crate::parse::full;
use crate::parse::headers::{ether, flag};
use crate::sources;
use crate::sys::barriers::reload;
use crate::sys::buffer::Buffer;
use crate::sys::frame::{Frame, is_from_this_host, is_local_without_socket};
use crate::sys::programs::egress_program;
use crate::sys::settings::on;

egress_program! {
    fn xdpd_egress(skb, packet) {
        packet.frame_length = skb.len();
        parse_and_note(skb, Some(skb), packet);
    }
}

#[inline(always)]
pub fn note_forwarded(frame: &Frame, packet: &mut Packet) {
    packet.frame_length = frame.total_length() as u32;
    parse_and_note(frame, None, packet);
}

/// `skb` is `None` for a frame that XDP forwards, which no socket of this host has sent.
#[inline(always)]
fn parse_and_note(frame: &impl Buffer, skb: Option<&TcContext>, packet: &mut Packet) {
    full::parse(frame, packet, 0, ether::ETHERNET);
    if packet.is(Packet::IP) && !packet.is(Packet::MALFORMED | Packet::LATER_FRAGMENT) {
        if on!(uses.sources) {
            sources::leaving::note(frame, packet, || skb.is_some_and(is_from_this_host));
        }
        note(skb, packet);
    }
}

#[inline(always)]
fn note(skb: Option<&TcContext>, packet: &Packet) {
    let Some(endpoints) = endpoints::of_leaving(packet) else { return };
    let (key, now) = (table::key(Kind::Flow, &endpoints), table::now());
    if packet.is(Packet::TCP) {
        note_segment(skb, packet, key, now);
    } else if let Some((key, phase)) = of_datagram(&endpoints, key, now) {
        insert(key, phase, reload(&endpoints.local_port), now);
    }
}

/// A SYN-ACK or a reset creates no flow, because a flood can make the host send those.
#[inline(always)]
fn note_segment(skb: Option<&TcContext>, packet: &Packet, key: Key, now: u64) {
    let (flags, local_port) = (tcp(packet).flags & flag::CONTROL, || reload(&packet.sport) as u16);
    if flags == flag::SYN {
        insert(key, Phase::Unanswered, local_port(), now);
    } else if flags == flag::SYN | flag::ACK {
        note_syn_ack(skb, packet, key, now);
    } else if let Some(flow) = find(key, now) {
        connection::note_leaving(packet, &flow, now);
    } else if flags == flag::ACK && !skb.is_some_and(|skb| will_xdp_find_the_socket(skb, packet)) {
        // The connection is older than the policy, or its entry was evicted.
        connection::open(key, local_port(), now, || connection::after_leaving(packet));
    }
}

/// XDP cannot find a container's socket, which is in another namespace. Nor can it find one that is
/// bound to a bond, because XDP runs on the bond's members, whereas this program runs on the bond.
#[inline(always)]
fn will_xdp_find_the_socket(skb: &TcContext, packet: &Packet) -> bool {
    sender_of(skb, &mut [0; _], packet, true)
        .is_some_and(|socket| socket.state() != LISTENING && !socket.is_bound_to_device())
}

#[inline(always)]
fn note_syn_ack(skb: Option<&TcContext>, packet: &Packet, key: Key, now: u64) {
    // The ports are being reused. The new connection must not inherit the old one's short timeout.
    if let Some(earlier) = find(key, now).filter(|flow| flow.status.is(Phase::Closing)) {
        earlier.update(earlier.status.with_phase(Phase::Expired), now);
    }
    let (state, is_bound) = skb
        .and_then(|skb| sender_of(skb, &mut [0; _], packet, true))
        .map_or((0, false), |socket| (socket.state(), socket.is_bound_to_device()));
    let is_from_host = match state {
        0 | BPF_TCP_TIME_WAIT => false,
        // Either this is the listener's SYN cookie, or NAT forwards the port past the listener, as
        // it does with docker-proxy.
        LISTENING => skb.is_some_and(is_local_without_socket),
        _ => true,
    };
    if !is_from_host || is_bound {
        // A SYN flood can cause these entries, so they are in the table's half for foreign flows.
        let acknowledgment = connection::sequence_number(packet).wrapping_add(1);
        insert(key.of_syn_ack(acknowledgment), Phase::Unanswered, 0, now);
    }
    if let Some(skb) = skb.filter(|_| is_from_host) {
        return_path::learn(skb, packet);
    } else if on!(uses.sources) {
        sources::leaving::note_foreign_listener(packet);
    }
}

/// Returns the entry to add for a leaving datagram, if any. A reply creates no flow, or a flood
/// that the host answers would become `established`.
#[inline(always)]
fn of_datagram(endpoints: &Endpoints, key: Key, now: u64) -> Option<(Key, Phase)> {
    if let Some(flow) = find(key, now) {
        flow.refresh(now);
        return None;
    }
    let any_client = endpoints.with_any_client();
    let (request, service) = (key.as_kind(Kind::Request), table::key(Kind::Service, &any_client));
    let serving = find(service, now);
    let Some(request) = find(request, now) else {
        // This may still be a reply, if a flood has evicted the request's entry.
        let may_be_answer =
            serving.is_some() && table::is_full_with_port(request, endpoints.local_port, now);
        return (!may_be_answer).then_some((key, Phase::Unanswered));
    };
    request.refresh(now);
    match serving {
        Some(serving) => serving.refresh(now),
        None => return Some((service, Phase::Unanswered)),
    }
    None
}
