//! The TC program that notes what the host, and the containers behind it, have begun.

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use xdpd_abi::context::Packet;
use xdpd_abi::flows::{Ends, Key, Kind, Life};

use super::ends;
use super::sockets::{LISTENING, sender_of};
use super::table::{self, find, insert};
use crate::parse::fields::{Flow, tcp};
use crate::parse::full;
use crate::parse::headers::{ether, flag};
use crate::sys::barriers::reload;
use crate::sys::maps::with_leaving_packet;

/// Always lets the next filter have its turn.
#[classifier]
pub fn xdpd_egress(skb: TcContext) -> i32 {
    with_leaving_packet(&skb, |packet| {
        packet.frame_length = skb.len();
        full::parse(&skb, packet, 0, ether::ETHERNET);
        if packet.is(Packet::IP) && !packet.is(Packet::MALFORMED | Packet::LATER_FRAGMENT) {
            note(&skb, packet);
        }
    });
    TC_ACT_UNSPEC
}

#[inline(always)]
fn note(skb: &TcContext, packet: &Packet) {
    let Some(ends) = ends::of_leaving(packet) else { return };
    let (key, now) = (table::key(Kind::Flow, &ends), table::now());
    let new = match packet.is(Packet::TCP) {
        true => of_segment(skb, packet, key, now).map(|life| (key, life)),
        false => of_datagram(&ends, key, now),
    };
    if let Some((key, life)) = new {
        insert(key, life, reload(&ends.local_port), now);
    }
}

/// The life of the entry to add, if any. A SYN-ACK and a reset, which a flood draws, begin nothing.
#[inline(always)]
fn of_segment(skb: &TcContext, packet: &Packet, key: Key, now: u64) -> Option<Life> {
    let flags = tcp(packet).flags;
    if flags & flag::CONTROL == flag::SYN {
        return Some(Life::Unanswered);
    }
    let Some(found) = find(key, now) else {
        // It began at the far end, or before the policy, and XDP will find no socket for it: that is
        // in a container, or bound to a device above this one.
        let goes_on = flags & flag::CONTROL == flag::ACK
            && sender_of(skb, &mut [0; _], packet).is_none_or(|it| it.state() == LISTENING);
        return goes_on.then_some(Life::Open);
    };
    // While a socket answers for the connection, its entry stays unanswered and is left to lapse.
    if flags & flag::RST != 0 {
        found.update(found.facts.with_life(Life::Over), now);
    } else if !found.facts.is(Life::Unanswered) {
        let is_closing = flags & flag::FIN != 0;
        found.update(
            if is_closing { found.facts.with_life(Life::Closing) } else { found.facts },
            now,
        );
    }
    None
}

/// The entry to add, if any. An answer begins no flow, or a flood that is answered would pass as
/// established.
#[inline(always)]
fn of_datagram(ends: &Ends, key: Key, now: u64) -> Option<(Key, Life)> {
    if let Some(flow) = find(key, now) {
        flow.refresh(now);
        return None;
    }
    let any_client = ends.with_any_client();
    let (request, service) = (key.as_kind(Kind::Request), table::key(Kind::Service, &any_client));
    let serving = find(service, now);
    let Some(request) = find(request, now) else {
        // A flood may have displaced the request.
        let may_be_answer = serving.is_some() && table::is_crowded(request, ends.local_port, now);
        return (!may_be_answer).then_some((key, Life::Unanswered));
    };
    request.refresh(now);
    match serving {
        Some(serving) => serving.refresh(now),
        None => return Some((service, Life::Unanswered)),
    }
    None
}
