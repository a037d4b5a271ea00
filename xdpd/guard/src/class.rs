//! Sorts packets into the classes within which a flood is compared with calm traffic.

use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;
use xdpd_policy::Proto;

use crate::sample::Sample;
use crate::signature::Signature;

const SYN: u32 = 0x02;
const ACK: u32 = 0x10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// Anything established or related.
    Exchange,
    Syn,
    /// Any other TCP.
    Segment,
    /// UDP and SCTP.
    Datagram,
    Icmp,
    /// A non-first fragment whose first fragment was not admitted.
    Orphan,
    OtherProtocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class {
    pub kind: Kind,
    pub proto: u32,
    /// The destination port or the ICMP type. `None` stands for any.
    pub service: Option<u32>,
}

impl Class {
    pub fn of(sample: &Sample) -> Self {
        let kind = match sample.value(Field::TcpFlags) {
            _ if matches!(sample.state, State::Established | State::Related) => Kind::Exchange,
            _ if sample.is(Packet::LATER_FRAGMENT) => Kind::Orphan,
            _ if sample.is(Packet::ICMP) => Kind::Icmp,
            Some(flags) if flags & (SYN | ACK) == SYN => Kind::Syn,
            Some(_) => Kind::Segment,
            None if sample.value(Field::Dport).is_some() => Kind::Datagram,
            None => Kind::OtherProtocol,
        };
        let service = sample.value(Field::Dport).or(sample.value(Field::IcmpType));
        Self { kind, proto: sample.packet.proto, service }
    }

    pub fn of_any_service(self) -> Self {
        Self { service: None, ..self }
    }

    pub fn has(self, sample: &Sample) -> bool {
        [Self::of(sample), Self::of(sample).of_any_service()].contains(&self)
    }

    pub fn is_tcp(self) -> bool {
        matches!(self.kind, Kind::Syn | Kind::Segment)
    }

    /// The matches that every rule against the class has. They exclude established traffic.
    pub fn signature(self) -> Signature {
        let service = if self.kind == Kind::Icmp { Field::IcmpType } else { Field::Dport };
        let signature = Signature::default()
            .with(Field::Proto, [Proto(self.proto)])
            .with_numbers(service, self.service)
            .with(Field::State, ["none", "listening"]);
        match self.kind {
            Kind::Syn => signature.with(Field::TcpFlags, ["syn,!ack"]),
            Kind::Segment => signature.with(Field::TcpFlags, ["!syn", "ack"]).unlistened(),
            Kind::Icmp if self.service.is_none() => signature.without_link_messages(self.proto),
            Kind::Exchange | Kind::Datagram => signature,
            Kind::Icmp | Kind::Orphan | Kind::OtherProtocol => signature.unlistened(),
        }
    }
}

impl Signature {
    /// Restricts the signature to `state none`, which excludes an ACK that returns a SYN cookie.
    pub(crate) fn unlistened(self) -> Self {
        self.with(Field::State, ["none"])
    }

    pub(crate) fn orphans() -> Self {
        Self::default().with(Field::Fragment, ["later"]).unlistened()
    }

    /// Excludes pings, which are a class of their own, and IPv6's neighbour discovery and MLD.
    pub(crate) fn without_link_messages(self, proto: u32) -> Self {
        let link = (proto == Proto::ICMPV6.0).then_some("!130-143");
        self.with(Field::IcmpType, ["!echo-request"].into_iter().chain(link)).unlistened()
    }
}
