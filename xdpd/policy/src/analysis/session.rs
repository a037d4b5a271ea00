//! Tells whether a policy would cut off a TCP session with this host, or keep out the next one.
//!
//! The answer is needed before a change is made, so it comes from the rules and not from a program.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use derive_more::Display;
use xdpd_abi::fields::{Field, Layer};
use xdpd_abi::inspection::State;

use crate::error::quoted;
use crate::{DeviceName, FieldValue, Matchable, Name, PlainPacket, Policy, Proto, Rule, Sets};

/// The two kinds of TCP segment that must get in for a client to stay connected and to reconnect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Segment {
    /// Data on the open connection.
    Data,
    /// The SYN of a new connection from the same source to the same port.
    NewSyn,
}

impl Segment {
    pub const BOTH: [Self; 2] = [Self::Data, Self::NewSyn];

    pub fn state(self) -> State {
        if self == Self::Data { State::Established } else { State::Listening }
    }

    fn tcp_flags(self) -> u32 {
        const ACK_PSH: u32 = 0x18;
        const SYN: u32 = 0x02;
        if self == Self::Data { ACK_PSH } else { SYN }
    }
}

#[derive(Clone, Copy, Debug, Display)]
#[display("{} {} {} {}", client.ip(), client.port(), server.ip(), server.port())]
pub struct Session {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// As in `SSH_CONNECTION`: the client's address and port, and then the server's.
impl FromStr for Session {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let mut end = || {
            let address: IpAddr = words.next()?.parse().ok()?;
            Some(SocketAddr::new(address.to_canonical(), words.next()?.parse().ok()?))
        };
        let (client, server) = end().zip(end()).ok_or_else(|| {
            format!("{} is not a session; write it like 192.0.2.9 50000 192.0.2.1 22", quoted(text))
        })?;
        Ok(Self { client, server })
    }
}

impl Session {
    /// Whether the session's packets arrive through a network interface at all.
    pub fn is_remote(&self) -> bool {
        self.client.ip() != self.server.ip() && !self.client.ip().is_loopback()
    }

    /// Returns each of `interfaces` on which the segment would not reach this host's stack, with
    /// the ban, rule or default that stops it.
    pub fn obstacles<'a>(
        &self,
        segment: Segment,
        policy: &Policy,
        sets: &Sets,
        interfaces: &[&'a DeviceName],
    ) -> Vec<(&'a DeviceName, String)> {
        let ban =
            sets.get(&Name::block()).and_then(|set| set.overlap(self.client.ip().into(), sets));
        let deciding = policy.rules.iter().filter(|rule| !rule.action.continues());
        let packet = self.packet(segment);
        let matching: Vec<_> = deciding.filter(|rule| may_match(rule, &packet, sets)).collect();
        let obstacle = |name: &DeviceName| {
            let interface = policy.interfaces.get(name)?;
            if let Some(entry) = ban.filter(|_| interface.blocks()) {
                return Some(format!("the ban of {}", entry.prefix));
            }
            let default = interface.default_action();
            match matching.iter().find(|rule| policy.applies(rule, name)) {
                Some(rule) => (!rule.action.delivers()).then(|| format!("rule {}", rule.name)),
                None => (!default.delivers()).then(|| format!("default = \"{default}\"")),
            }
        };
        interfaces.iter().filter_map(|&name| Some((name, obstacle(name)?))).collect()
    }

    /// Builds a packet from what the session tells. Other fields, such as length, stay absent.
    fn packet(&self, segment: Segment) -> PlainPacket<'static> {
        use FieldValue::{Address, Number};
        PlainPacket::default()
            .with(Field::EtherType, Number(if self.client.is_ipv4() { 0x0800 } else { 0x86DD }))
            .with(Field::Src, Address(self.client.ip().into()))
            .with(Field::Dst, Address(self.server.ip().into()))
            .with(Field::Proto, Number(Proto::TCP.0))
            .with(Field::Fragment, Number(0))
            .with(Field::Sport, Number(self.client.port().into()))
            .with(Field::Dport, Number(self.server.port().into()))
            .with(Field::TcpFlags, Number(segment.tcp_flags()))
            .with(Field::State, Number(segment.state() as u32))
            // A client with a session has completed a handshake.
            .with(Field::Known, Number(1))
    }
}

/// Whether the rule may match the segment. A match on an unknown field is assumed to hold only if
/// the rule lets the segment in, so that a guess never causes a warning.
fn may_match(rule: &Rule, segment: &PlainPacket, sets: &Sets) -> bool {
    rule.matches.iter().all(|condition| match segment.value(condition.field()) {
        FieldValue::Absent if condition.field().layer() != Layer::Icmp => rule.action.delivers(),
        _ => condition.holds(segment, sets),
    })
}
