//! Checks the `state` of each packet, and the entries that it adds to the flow table.

use std::net::{TcpListener, UdpSocket};

use xdpd_abi::outcomes::Outcome::{DropDefault, Pass};
use xdpd_lab::frame::{ACK, ICMP, Packet, RST, SYN, TCP};

use crate::cases::Entry::{Datagram, Flow, Request, Service, SynAck};
use crate::cases::{Case, arrives, leaves};
use crate::rig::Rig;

const POLICY: &str = "rules = [
        { name = 'established', state = 'established', action = 'pass' },
        { name = 'related', state = 'related', action = 'pass' },
        { name = 'listening', state = 'listening', action = 'pass' },
    ]
    interfaces.eth0.default = 'drop'";

fn has_state(name: &'static str, packet: &Packet, state: &str) -> Case {
    match state {
        "none" => arrives(name, packet.bytes(), DropDefault),
        _ => arrives(name, packet.bytes(), Pass).matching(state),
    }
}

/// A UDP packet from a remote address to a port of this host.
fn inbound(port: u16) -> Packet {
    Packet::default().from("192.0.2.7").to("198.18.0.1", port)
}

/// Reverses a packet. It goes to an unassigned MAC address, so that the peer does not answer.
fn outbound(inbound: &Packet) -> Packet {
    Packet { dst_mac: [2, 9, 9, 9, 9, 9], ..inbound.reversed() }
}

fn error_about(sent: &Packet) -> Packet {
    Packet { proto: ICMP, flags: 3, dst: sent.src, payload: sent.ip(), ..inbound(0) }
}

#[also_on(linux_6_1, arm64)]
#[test]
fn only_answers_to_what_the_host_has_sent_are_established() {
    let (answer, other) = (inbound(5000), inbound(5001));
    let pong = |echo_id| Packet { proto: ICMP, flags: 0, echo_id, ..inbound(0) };
    Rig::new(POLICY).check([
        has_state("nobody has asked", &answer, "none"),
        leaves("a query", outbound(&answer).bytes()).adding(Flow),
        leaves("the query again", outbound(&answer).bytes()),
        has_state("its answer", &answer, "established"),
        has_state("another port", &other, "none"),
        has_state("another source", &answer.clone().from("192.0.2.8"), "none"),
        has_state("an error about it", &error_about(&outbound(&answer)), "related"),
        has_state("an error about another", &error_about(&outbound(&other)), "none"),
        leaves("a ping", Packet { flags: 8, ..outbound(&pong(7)) }.bytes()).adding(Flow),
        has_state("its answer", &pong(7), "established"),
        has_state("another identifier", &pong(8), "none"),
        leaves("the answer to a ping", outbound(&pong(9)).bytes()),
    ]);
}

#[also_on(linux_6_1)]
#[test]
fn answering_a_client_does_not_make_it_established() {
    let rig = Rig::new(POLICY);
    let _sockets = (UdpSocket::bind("198.18.0.1:53"), TcpListener::bind("198.18.0.1:80"));
    let segment = |port, flags| Packet { proto: TCP, flags, ..inbound(port) };
    let query = inbound(53);
    rig.check([
        has_state("a query", &query, "listening").adding(Request),
        leaves("its answer", outbound(&query).bytes()).adding(Service),
        has_state("the next query", &query, "listening"),
        has_state("an error about the answer", &error_about(&outbound(&query)), "related"),
        has_state("a SYN", &segment(80, SYN), "listening"),
        has_state("a SYN for a closed port", &segment(81, SYN), "none"),
        has_state("a stray ACK", &segment(80, ACK), "none"),
        leaves("a reset", outbound(&segment(81, RST | ACK)).bytes()),
    ]);
}

#[also_on(linux_6_1)]
#[test]
fn the_connection_of_a_container_needs_the_right_numbers() {
    let segment = |flags, sequence, acknowledgment| Packet {
        proto: TCP,
        flags,
        sequence,
        acknowledgment,
        payload: Vec::new(),
        ..inbound(0).to("172.17.0.2", 80)
    };
    Rig::new(POLICY).check([
        leaves("a SYN-ACK", outbound(&segment(SYN | ACK, 500, 1)).bytes()).adding(SynAck),
        has_state("a blind ACK", &segment(ACK, 1, 999), "none"),
        has_state("the client's ACK", &segment(ACK, 1, 501), "established")
            .adding(Flow)
            .removing(SynAck),
        has_state("a later segment", &segment(ACK, 1, 999), "established"),
        leaves("a stray reset", outbound(&segment(RST, 1 << 30, 0)).bytes()),
        leaves("the real reset", outbound(&segment(RST, 501, 0)).bytes()).removing(Flow),
        has_state("a segment after it", &segment(ACK, 1, 501), "none"),
    ]);
}

/// Marked to run only on the host: a datagram's entry lasts two seconds, which is too short for an
/// emulated guest.
#[needs(host_tools)]
#[test]
fn later_fragments_follow_the_first() {
    let fragment = |port, fragment_id, offset| Packet {
        fragment: Some((offset, true)),
        fragment_id,
        ..inbound(port)
    };
    Rig::new(POLICY).check([
        leaves("a query", outbound(&inbound(5000)).bytes()).adding(Flow),
        has_state("a later fragment alone", &fragment(5000, 1, 3), "none"),
        has_state("the answer's first", &fragment(5000, 1, 0), "established").adding(Datagram),
        has_state("its later one", &fragment(5000, 1, 3), "related"),
        has_state("another datagram's", &fragment(5000, 2, 3), "none"),
        has_state("a first one that is dropped", &fragment(5001, 1, 0), "none").removing(Datagram),
        has_state("a later one after that", &fragment(5001, 1, 3), "none"),
    ]);
}
