//! The whole parser, for any frame, and for the packet inside a tunnel.

use xdpd_abi::tables::{NO_BYTE, NO_SHORT};

use super::headers::{ETHERNET_LENGTH, Extension, Ipv4, Ipv6, Ports, Tag, Tcp, ether, proto};
use super::{Address, Packet, RareFields, macs};
use crate::sys::calls::{reload, separately};
use crate::sys::frame::Frame;

const MAX_VLAN_TAGS: usize = 4;
const MAX_EXTENSION_HEADERS: usize = 8;

separately! {
    /// Parses what starts at `offset`, given its Ethernet type. Zero for a malformed frame, of
    /// which what could be read is filled in.
    pub fn parse as xdpd_parse(frame, packet: &mut Packet, offset, ether_type) {
        packet.clear();
        packet.network(frame, offset & 0xFFFF, ether_type as u16).is_some().into()
    }
}

/// What is left of the IP packet.
struct Rest {
    /// By the IP header, so without Ethernet padding.
    length: u64,
    is_later_fragment: bool,
}

impl Packet {
    #[inline(always)]
    fn clear(&mut self) {
        (self.traits, self.src, self.dst) = Default::default();
        (self.proto, self.sport, self.dport) = (NO_BYTE.into(), NO_SHORT.into(), NO_SHORT.into());
        self.rare = RareFields {
            vlan: NO_SHORT,
            ether_type: NO_SHORT,
            length: NO_SHORT,
            hop_limit: NO_BYTE,
            tcp_flags: NO_BYTE,
            icmp_type: NO_BYTE,
        };
    }

    #[inline(always)]
    fn network(&mut self, frame: Frame, offset: u64, mut ether_type: u16) -> Option<()> {
        self.payload = offset;
        if ether_type == ether::ETHERNET {
            (self.src.high, self.dst.high) = macs(frame, offset);
            ether_type = self.link(frame, offset)?;
        }
        self.rare.ether_type = u16::from_be(ether_type).into();
        let rest = match ether_type {
            ether::IPV4 => self.ipv4(frame)?,
            ether::IPV6 => self.ipv6(frame)?,
            ether::ARP | ether::SLOW_PROTOCOLS => {
                self.traits = Self::NEIGHBOR;
                return Some(());
            }
            _ => return Some(()),
        };
        if rest.is_later_fragment { Some(()) } else { self.transport(frame, rest.length) }
    }

    /// Moves past the tags, and returns the type after them.
    #[inline(always)]
    fn link(&mut self, frame: Frame, start: u64) -> Option<u16> {
        let mut ether_type: u16 = frame.read(start + 12)?;
        self.payload = start + ETHERNET_LENGTH;
        for depth in 0..=MAX_VLAN_TAGS {
            if !ether::is_tag(ether_type) {
                return Some(ether_type);
            }
            let tag: Tag = frame.read(self.payload())?;
            if depth == 0 {
                self.rare.vlan = tag.id();
            }
            ether_type = tag.ether_type;
            self.payload += 4;
        }
        None
    }

    /// Read from memory each time, so that the verifier does not tell paths apart by it.
    #[inline(always)]
    fn payload(&self) -> u64 {
        reload(&self.payload)
    }

    #[inline(always)]
    fn ipv4(&mut self, frame: Frame) -> Option<Rest> {
        let offset = self.payload();
        let Some(ip) = frame.read::<Ipv4>(offset) else {
            self.src = Address::v4(frame.copy(offset + 12)?);
            self.traits = Self::IPV4;
            return None;
        };
        (self.traits, self.src, self.dst) = (Self::IPV4, Address::v4(ip.src), Address::v4(ip.dst));
        let header = u64::from(ip.version_and_length & 15) * 4;
        let total = u64::from(u16::from_be(ip.total_length));
        (self.proto, self.payload) = (ip.proto.into(), offset + header);
        (self.rare.length, self.rare.hop_limit) = (total as u32, ip.ttl.into());
        if ip.is_fragment() {
            self.traits |= Self::FRAGMENT;
        }
        let is_whole = (Ipv4::WITHOUT_OPTIONS..=0x4F).contains(&ip.version_and_length)
            && offset + total <= frame.length;
        let is_later_fragment = ip.fragment & 0x1FFF_u16.to_be() != 0;
        is_whole.then_some(Rest { length: total.checked_sub(header)?, is_later_fragment })
    }

    #[inline(always)]
    fn ipv6(&mut self, frame: Frame) -> Option<Rest> {
        let offset = self.payload();
        let Some(ip) = frame.read::<Ipv6>(offset) else {
            self.src = Address::v6(frame.copy(offset + 8)?);
            self.traits = Self::IPV6;
            return None;
        };
        (self.traits, self.src, self.dst) = (Self::IPV6, Address::v6(ip.src), Address::v6(ip.dst));
        (self.proto, self.payload) = (ip.next_header.into(), offset + size_of::<Ipv6>() as u64);
        (self.rare.length, self.rare.hop_limit) = (ip.length(), ip.hop_limit.into());
        let end = self.payload + u64::from(u16::from_be(ip.payload_length));
        if !ip.has_its_version() || end > frame.length {
            return None;
        }
        let is_later_fragment = self.extension_headers(frame, end)?;
        Some(Rest { length: end.checked_sub(self.payload())?, is_later_fragment })
    }

    /// Moves past them. True if they end with the header of a later fragment.
    #[inline(always)]
    fn extension_headers(&mut self, frame: Frame, end: u64) -> Option<bool> {
        let mut room = MAX_EXTENSION_HEADERS;
        // Linux 6.1 refuses a loop whose end runs on into its start, so the test stays at the end.
        if self.is_at_extension_header() {
            loop {
                if self.extension_header(frame, end)? {
                    return Some(true);
                }
                room -= 1;
                if !self.is_at_extension_header() {
                    break;
                }
                if room == 0 {
                    return None;
                }
            }
        }
        Some(false)
    }

    #[inline(always)]
    fn is_at_extension_header(&self) -> bool {
        use proto::{AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ROUTING};
        matches!(
            reload(&self.proto) as u8,
            HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS
        )
    }

    #[inline(always)]
    fn extension_header(&mut self, frame: Frame, end: u64) -> Option<bool> {
        let header: Extension = frame.copy(self.payload())?;
        let kind = reload(&self.proto) as u8;
        self.proto = header.next_header.into();
        self.payload += match kind {
            proto::FRAGMENT => 8,
            proto::AUTHENTICATION => (u64::from(header.length) + 2) * 4,
            _ => (u64::from(header.length) + 1) * 8,
        };
        // With no offset and nothing to follow, it is a whole packet (RFC 6946).
        let is_fragment = kind == proto::FRAGMENT && header.fragment & 0xFFF9_u16.to_be() != 0;
        if is_fragment {
            self.traits |= Self::FRAGMENT;
        }
        (self.payload <= end).then_some(is_fragment && header.fragment & 0xFFF8_u16.to_be() != 0)
    }

    #[inline(always)]
    fn transport(&mut self, frame: Frame, length: u64) -> Option<()> {
        let (offset, holds) = (self.payload(), |header: u64| (length >= header).then_some(()));
        let ports: Ports = match self.proto as u8 {
            kind @ (proto::UDP | proto::SCTP) => {
                holds(if kind == proto::UDP { 8 } else { 12 })?;
                frame.read(offset)?
            }
            proto::TCP => {
                let tcp = frame.read::<Tcp>(offset).filter(|tcp| tcp.fits(length))?;
                self.rare.tcp_flags = tcp.flags.into();
                tcp.ports
            }
            proto::ICMP | proto::ICMPV6 => {
                holds(8)?;
                self.rare.icmp_type = frame.read::<u8>(offset)?.into();
                if self.is_neighbor_message() {
                    self.traits |= Self::NEIGHBOR;
                }
                return Some(());
            }
            _ => return Some(()),
        };
        (self.sport, self.dport) = (u16::from_be(ports.src).into(), u16::from_be(ports.dst).into());
        Some(())
    }

    /// Only what cannot have crossed a router counts, or anyone could use these types to get in.
    #[inline(always)]
    fn is_neighbor_message(&self) -> bool {
        let link_local_source = self.src.high >> 54 == 0xFE80 >> 6;
        let link_multicast = self.dst.high >> 48 == 0xFF02;
        self.traits == Self::IPV6
            && self.proto == u64::from(proto::ICMPV6)
            && match self.rare.icmp_type {
                133..=137 => self.rare.hop_limit == 255,
                130..=132 | 143 => link_local_source || link_multicast,
                _ => false,
            }
    }
}
