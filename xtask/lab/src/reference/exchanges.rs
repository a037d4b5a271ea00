//! The model of `state`, written from docs/connections.md. Nothing in it expires.

use std::collections::HashSet;
use std::net::IpAddr;

use super::fields::State;
use super::policy::Decision;
use crate::frame::{ACK, FIN, ICMP, ICMPV6, Packet, RST, SYN, TCP, UDP};

/// A 5-tuple as this host sees it. For a ping, both ports hold the echo identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub proto: u8,
    pub local: (IpAddr, u16),
    pub remote: (IpAddr, u16),
}

impl Tuple {
    fn of_leaving(packet: &Packet) -> Self {
        let (sport, dport) = match packet.proto {
            TCP | UDP => (packet.sport, packet.dport),
            ICMP | ICMPV6 => (packet.echo_id, packet.echo_id),
            _ => (0, 0),
        };
        Self { proto: packet.proto, local: (packet.src, sport), remote: (packet.dst, dport) }
    }

    fn of_arriving(packet: &Packet) -> Self {
        let Self { proto, local, remote } = Self::of_leaving(packet);
        Self { proto, local: remote, remote: local }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Socket {
    /// A TCP listener, or a UDP socket that is not connected, with its protocol.
    Bound(u8, (IpAddr, u16)),
    Connected(Tuple),
}

#[derive(Default)]
pub struct Exchanges {
    sockets: HashSet<Socket>,
    /// Exchanges that this side started, and the TCP connections of containers.
    flows: HashSet<Tuple>,
    /// Exchanges that the remote side started and the policy admitted. Answering one does not
    /// create a flow.
    requests: HashSet<Tuple>,
    /// The SYN-ACKs that containers have sent, each with the number that acknowledges it.
    syn_acks: HashSet<(Tuple, u32)>,
    /// The datagrams whose first fragment was admitted, by source, destination and identifier.
    datagrams: HashSet<(IpAddr, IpAddr, u16)>,
}

fn is_icmp_of_type(packet: &Packet, types: &[u8], types_in_ipv6: &[u8]) -> bool {
    packet.proto == ICMP && types.contains(&packet.flags)
        || packet.proto == ICMPV6 && types_in_ipv6.contains(&packet.flags)
}

fn is_icmp(packet: &Packet) -> bool {
    matches!(packet.proto, ICMP | ICMPV6)
}

impl Exchanges {
    pub fn new(sockets: impl IntoIterator<Item = Socket>) -> Self {
        Self { sockets: sockets.into_iter().collect(), ..Self::default() }
    }

    /// Notes a packet that leaves. A SYN-ACK must be a container's, and a reset must have a plausible
    /// sequence number.
    pub fn note_leaving(&mut self, packet: &Packet) {
        let tuple = Tuple::of_leaving(packet);
        let begins_flow = match (packet.proto, packet.flags) {
            (TCP, SYN) => true,
            (TCP, ACK) => !self.sockets.contains(&Socket::Connected(tuple)),
            (TCP, flags) => {
                if flags == SYN | ACK {
                    self.syn_acks.insert((tuple, packet.sequence + 1));
                } else if flags & RST != 0 {
                    self.flows.remove(&tuple);
                }
                false
            }
            _ if is_icmp(packet) => is_icmp_of_type(packet, &[8], &[128]),
            _ => !self.requests.contains(&tuple),
        };
        if begins_flow {
            self.flows.insert(tuple);
        }
    }

    /// The state of a packet that arrives. `quoted` is the packet inside an ICMP error.
    pub fn state(&self, packet: &Packet, quoted: Option<&Packet>) -> State {
        let tuple = Tuple::of_arriving(packet);
        let state_if = |holds, state| if holds { state } else { State::None };
        let is_bound = self.sockets.contains(&Socket::Bound(tuple.proto, tuple.local));
        if packet.fragment.is_some_and(|(offset, _)| offset != 0) {
            let datagram = (packet.src, packet.dst, packet.fragment_id);
            state_if(self.datagrams.contains(&datagram), State::Related)
        } else if is_icmp_of_type(packet, &[3, 11, 12], &[1, 2, 3, 4]) {
            let is_ours = quoted.is_some_and(|quoted| {
                let tuple = Tuple::of_leaving(quoted);
                quoted.src == packet.dst
                    && (!is_icmp(quoted) || is_icmp_of_type(quoted, &[8], &[128]))
                    && (self.is_open(tuple) || self.requests.contains(&tuple))
            });
            state_if(is_ours, State::Related)
        } else if is_icmp(packet) {
            let is_answer = is_icmp_of_type(packet, &[0], &[129]) && self.is_open(tuple);
            state_if(is_answer, State::Established)
        } else if packet.proto == TCP && packet.flags & (SYN | ACK) == SYN {
            state_if(packet.flags == SYN && is_bound, State::Listening)
        } else if self.is_open(tuple) || self.answers_syn_ack(packet) {
            State::Established
        } else {
            state_if(packet.proto == UDP && is_bound, State::Listening)
        }
    }

    /// Records the entries that an incoming packet creates or removes.
    pub fn note_arriving(&mut self, packet: &Packet, state: State, decision: &Decision<'_>) {
        let (tuple, is_admitted) = (Tuple::of_arriving(packet), decision.action != "drop");
        match packet.fragment {
            Some((0, _)) if is_admitted => {
                self.datagrams.insert((packet.src, packet.dst, packet.fragment_id));
            }
            Some((1.., _)) => return,
            _ => {}
        }
        if !decision.has_asked_for_state || is_icmp(packet) {
            return;
        }
        if self.answers_syn_ack(packet) && !self.is_open(tuple) {
            self.syn_acks.remove(&(tuple, packet.acknowledgment));
            self.flows.insert(tuple);
        } else if packet.proto != TCP && is_admitted && state != State::Established {
            self.requests.insert(tuple);
        }
    }

    fn is_open(&self, tuple: Tuple) -> bool {
        self.flows.contains(&tuple) || self.sockets.contains(&Socket::Connected(tuple))
    }

    fn answers_syn_ack(&self, packet: &Packet) -> bool {
        packet.flags & !FIN == ACK
            && self.syn_acks.contains(&(Tuple::of_arriving(packet), packet.acknowledgment))
    }
}
