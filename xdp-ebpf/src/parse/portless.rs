//! The fast parser for the other packets that floods are made of: ICMP, fragments, and protocols
//! without ports. Like [`super::plain`], it leaves any doubtful packet to [`super::full`].

use xdpd_abi::context::Packet;
use xdpd_abi::fields::NO_SHORT;

use super::headers::{Extension, Ipv4, Ports, SHORT_HEADER, proto};
use super::ip_header::Header;
use crate::sys::barriers::hide_from_compiler;
use crate::sys::frame::View;
use crate::sys::tables::hide_from_verifier;

const TRAITS: u32 = Packet::ICMP | Packet::FRAGMENT | Packet::LATER_FRAGMENT;

/// A packet's flags, protocol and ports, packed into one register. Only a first fragment has ports.
#[derive(Clone, Copy)]
pub struct Portless(u64);

impl Portless {
    /// `total` is the length of the IP packet.
    #[inline(always)]
    pub fn parse<H: Header>(headers: &View<'_, H::WithPorts>, total: u64) -> Option<Self> {
        let (header, kind) = (size_of::<H>() as u64, headers.byte(H::PROTO_OFFSET) as u8);
        let ip: Ipv4 = headers.start();
        let found = if H::FAMILY == Packet::IPV4 && ip.is_fragment() {
            Self::of_fragment::<H>(headers, total, kind, ip.is_later_fragment())?
        } else if H::FAMILY == Packet::IPV6 && proto::is_extension(kind) {
            let extension: Extension = headers.get(header)?;
            (kind == proto::FRAGMENT && extension.is_fragment()).then_some(())?;
            Self::of_fragment::<H>(headers, total, extension.next_header, extension.is_later())?
        } else if kind == proto::ICMP || kind == proto::ICMPV6 {
            let [icmp_type, ..]: [u8; SHORT_HEADER as usize] = headers.get(header)?;
            let may_be_neighbor = H::FAMILY == Packet::IPV6 && (130..=143).contains(&icmp_type);
            (total >= header + SHORT_HEADER && !may_be_neighbor).then_some(())?;
            Self::new(Packet::ICMP, kind)
        } else {
            let has_ports = matches!(kind, proto::TCP | proto::UDP | proto::SCTP);
            (total > header && !has_ports).then_some(Self::new(0, kind))?
        };
        Some(Self(hide_from_verifier(found.0)))
    }

    #[inline(always)]
    fn new(traits: u32, kind: u8) -> Self {
        Self::with_ports(traits, kind, [NO_SHORT; 2])
    }

    #[inline(always)]
    fn with_ports(traits: u32, kind: u8, [sport, dport]: [u32; 2]) -> Self {
        Self(
            u64::from(dport) << 47
                | u64::from(sport) << 16
                | u64::from(kind) << 8
                | u64::from(traits),
        )
    }

    /// Makes each use extract its field again, so that the verifier's paths stay mergeable.
    #[inline(always)]
    fn bits(self) -> u64 {
        hide_from_compiler(self.0)
    }

    /// The flags of [`Packet`], except for the IP family.
    #[inline(always)]
    pub fn traits(self) -> u32 {
        self.bits() as u32 & TRAITS
    }

    #[inline(always)]
    pub fn is(self, any_of: u32) -> bool {
        any_of & TRAITS != 0 && self.traits() & any_of != 0
    }

    #[inline(always)]
    pub fn proto(self) -> u64 {
        self.bits() >> 8 & 0xFF
    }

    #[inline(always)]
    pub fn sport(self) -> u64 {
        self.bits() >> 16 & 0x1_FFFF
    }

    #[inline(always)]
    pub fn dport(self) -> u64 {
        self.bits() >> 47
    }

    /// The length of the IP header plus any fragment header.
    #[inline(always)]
    pub fn header_length<H: Header>(self) -> u64 {
        size_of::<H>() as u64
            + u64::from((self.traits() / Packet::FRAGMENT) & 1) * H::FRAGMENT_HEADER
    }

    #[inline(always)]
    fn of_fragment<H: Header>(
        headers: &View<'_, H::WithPorts>,
        total: u64,
        kind: u8,
        is_later: bool,
    ) -> Option<Self> {
        let start = size_of::<H>() as u64 + H::FRAGMENT_HEADER;
        if is_later {
            return (total >= start)
                .then_some(Self::new(Packet::FRAGMENT | Packet::LATER_FRAGMENT, kind));
        }
        (kind == proto::UDP && total >= start + SHORT_HEADER).then_some(())?;
        let Ports { src, dst } = headers.get(start)?;
        Some(Self::with_ports(
            Packet::FRAGMENT,
            kind,
            [src, dst].map(|port| u16::from_be(port).into()),
        ))
    }
}
