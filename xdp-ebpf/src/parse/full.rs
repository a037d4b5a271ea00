//! The full parser: for any frame, for the packet inside a tunnel, and for XDP and TC alike.

use core::mem::offset_of;

use xdpd_abi::context::{Address, Packet};
use xdpd_abi::fields::{NO_BYTE, NO_SHORT};

use super::headers::{ETHERNET_LENGTH, Extension, Ipv4, Ipv6, Ports, Tag, Tcp, ether, macs, proto};
use crate::sys::barriers::reload;
use crate::sys::buffer::Buffer;

const MAX_VLAN_TAGS: usize = 4;
const MAX_EXTENSION_HEADERS: usize = 8;
/// The maximum of an IP length field. A longer packet, as from BIG TCP, has zero in that field.
const MAX_LENGTH: u64 = 0xFFFF;

/// Parses the headers of type `ether_type` at `offset` into `packet`. The caller must have set
/// `packet.frame_length`.
#[inline(always)]
pub fn parse(frame: &impl Buffer, packet: &mut Packet, offset: u64, ether_type: u16) {
    (packet.traits, packet.src, packet.dst) = Default::default();
    (packet.vlan, packet.ether_type) = (NO_SHORT, NO_SHORT);
    (packet.proto, packet.sport, packet.dport) = (NO_BYTE, NO_SHORT, NO_SHORT);
    if (Parser { frame, packet }).network(offset & 0xFFFF, ether_type).is_none() {
        packet.traits |= Packet::MALFORMED;
    }
}

/// What follows the IP header and its extension headers.
struct Rest {
    /// According to the IP header, so without Ethernet padding.
    length: u64,
    is_later_fragment: bool,
}

struct Parser<'a, B> {
    frame: &'a B,
    packet: &'a mut Packet,
}

impl<B: Buffer> Parser<'_, B> {
    /// Read from memory each time, so that the verifier forgets its bounds and can merge paths.
    #[inline(always)]
    fn offset(&self) -> u64 {
        reload(&self.packet.transport_offset).into()
    }

    #[inline(always)]
    fn move_to(&mut self, offset: u64) {
        self.packet.transport_offset = offset as u32;
    }

    #[inline(always)]
    fn network(&mut self, offset: u64, mut ether_type: u16) -> Option<()> {
        self.move_to(offset);
        if ether_type == ether::ETHERNET {
            (self.packet.src.high, self.packet.dst.high) = macs(self.frame, offset);
            ether_type = self.link(offset)?;
        }
        self.packet.ether_type = u16::from_be(ether_type).into();
        self.packet.network_offset = self.offset() as u16;
        let rest = match ether_type {
            ether::IPV4 => self.ipv4()?,
            ether::IPV6 => self.ipv6()?,
            ether::ARP | ether::SLOW_PROTOCOLS => {
                self.packet.traits = Packet::NEIGHBOR;
                return Some(());
            }
            _ => return Some(()),
        };
        if rest.is_later_fragment {
            self.packet.traits |= Packet::LATER_FRAGMENT;
            return Some(());
        }
        self.packet.transport_length = rest.length.min(MAX_LENGTH) as u16;
        self.transport(rest.length)
    }

    /// Skips the Ethernet header and the VLAN tags, and returns the Ethernet type after them.
    #[inline(always)]
    fn link(&mut self, start: u64) -> Option<u16> {
        let mut ether_type: u16 = self.frame.read(start + 12)?;
        self.move_to(start + ETHERNET_LENGTH);
        for depth in 0..=MAX_VLAN_TAGS {
            if !ether::is_tag(ether_type) {
                return Some(ether_type);
            }
            let tag: Tag = self.frame.read(self.offset())?;
            if depth == 0 {
                self.packet.vlan = tag.id();
            }
            ether_type = tag.ether_type;
            self.packet.transport_offset += 4;
        }
        None
    }

    #[inline(always)]
    fn ipv4(&mut self) -> Option<Rest> {
        let (offset, packet) = (self.offset(), &mut *self.packet);
        let Some(words) = self.frame.read::<[u32; 5]>(offset) else {
            packet.src = Address::v4(self.frame.copy(offset + 12)?);
            packet.traits = Packet::IPV4;
            return None;
        };
        let ip: Ipv4 = bytemuck::cast(words);
        (packet.src, packet.dst) = (Address::v4(ip.src), Address::v4(ip.dst));
        packet.ip_header = [words[0], words[1], words[2], words[3]];
        packet.traits = Packet::IPV4 | if ip.is_fragment() { Packet::FRAGMENT } else { 0 };
        packet.fragment_id = ip.id.into();
        let header = u64::from(ip.version_and_length & 15) * 4;
        let mut total = u64::from(u16::from_be(ip.total_length));
        (packet.proto, packet.transport_offset) = (ip.proto.into(), (offset + header) as u32);
        if total == 0 {
            total = self.implicit_length(offset, offset_of!(Ipv4, total_length), false);
        }
        let is_whole = (Ipv4::WITHOUT_OPTIONS..=0x4F).contains(&ip.version_and_length)
            && offset + total <= self.packet.frame_length.into();
        let is_later_fragment = ip.is_later_fragment();
        is_whole.then_some(Rest { length: total.checked_sub(header)?, is_later_fragment })
    }

    #[inline(always)]
    fn ipv6(&mut self) -> Option<Rest> {
        let (offset, packet) = (self.offset(), &mut *self.packet);
        let Some(words) = self.frame.read::<[u64; 5]>(offset) else {
            packet.src = Address::v6(self.frame.copy(offset + 8)?);
            packet.traits = Packet::IPV6;
            return None;
        };
        let ip: Ipv6 = bytemuck::cast(words);
        (packet.src, packet.dst) = (Address::v6(ip.src), Address::v6(ip.dst));
        packet.ip_header = bytemuck::cast([words[0], words[1]]);
        (packet.traits, packet.proto) = (Packet::IPV6, ip.next_header.into());
        let payload = offset + size_of::<Ipv6>() as u64;
        let mut end = payload + u64::from(u16::from_be(ip.payload_length));
        packet.transport_offset = payload as u32;
        if ip.payload_length == 0 {
            // The kernel accepts a zero length before any hop-by-hop header, as in a jumbogram.
            let is_jumbogram = ip.next_header == proto::HOP_BY_HOP;
            end += self.implicit_length(payload, offset_of!(Ipv6, payload_length), is_jumbogram);
        }
        if !ip.has_valid_version() || end > self.packet.frame_length.into() {
            return None;
        }
        let is_later_fragment = self.extension_headers(end)?;
        Some(Rest { length: end.checked_sub(self.offset())?, is_later_fragment })
    }

    /// The length to use if the IP header says zero: the rest of the frame from `start`, if that
    /// exceeds 65,535 or `is_jumbogram` is set, and otherwise zero. Rules see at most 65,535.
    #[inline(always)]
    fn implicit_length(&mut self, start: u64, field: usize, is_jumbogram: bool) -> u64 {
        core::hint::cold_path();
        let rest = u64::from(reload(&self.packet.frame_length)).saturating_sub(start);
        if rest <= MAX_LENGTH && !is_jumbogram {
            return 0;
        }
        let words: &mut [u16; 8] = bytemuck::cast_mut(&mut self.packet.ip_header);
        words[field / 2] = (rest.min(MAX_LENGTH) as u16).to_be();
        rest
    }

    /// Skips the extension headers. Returns true if the last one marks a later fragment.
    #[inline(always)]
    fn extension_headers(&mut self, end: u64) -> Option<bool> {
        let mut left = MAX_EXTENSION_HEADERS;
        // Linux 6.1 refuses a loop whose back edge is a fall-through, so the test stays at the end.
        if self.is_at_extension_header() {
            loop {
                if self.extension_header(end)? {
                    return Some(true);
                }
                left -= 1;
                if !self.is_at_extension_header() {
                    break;
                }
                if left == 0 {
                    return None;
                }
            }
        }
        Some(false)
    }

    #[inline(always)]
    fn is_at_extension_header(&self) -> bool {
        proto::is_extension(reload(&self.packet.proto) as u8)
    }

    #[inline(always)]
    fn extension_header(&mut self, end: u64) -> Option<bool> {
        let header: Extension = self.frame.copy(self.offset())?;
        let packet = &mut *self.packet;
        let kind = reload(&packet.proto) as u8;
        packet.proto = header.next_header.into();
        packet.transport_offset += match kind {
            proto::FRAGMENT => 8,
            proto::AUTHENTICATION => (u32::from(header.length) + 2) * 4,
            _ => (u32::from(header.length) + 1) * 8,
        };
        let is_fragment = kind == proto::FRAGMENT && header.is_fragment();
        if is_fragment {
            packet.traits |= Packet::FRAGMENT;
            packet.fragment_id = header.id;
        }
        (u64::from(packet.transport_offset) <= end).then_some(is_fragment && header.is_later())
    }

    #[inline(always)]
    fn transport(&mut self, length: u64) -> Option<()> {
        let (offset, holds) = (self.offset(), |header: u64| (length >= header).then_some(()));
        let ports: Ports = match self.packet.proto as u8 {
            kind @ (proto::UDP | proto::SCTP) => {
                holds(if kind == proto::UDP { 8 } else { 12 })?;
                self.frame.read(offset)?
            }
            proto::TCP => {
                self.packet.transport_header = self.frame.read(offset)?;
                let tcp: Tcp = bytemuck::cast(self.packet.transport_header);
                tcp.fits(length).then_some(())?;
                self.packet.traits |= Packet::TCP;
                tcp.ports
            }
            proto::ICMP | proto::ICMPV6 => {
                holds(8)?;
                let [header, rest]: [u32; 2] = self.frame.read(offset)?;
                (self.packet.transport_header[0], self.packet.transport_header[1]) = (header, rest);
                if self.is_neighbor_message(header.to_ne_bytes()[0]) {
                    self.packet.traits |= Packet::NEIGHBOR;
                }
                self.packet.traits |= Packet::ICMP;
                return Some(());
            }
            _ => return Some(()),
        };
        self.packet.sport = u16::from_be(ports.src).into();
        self.packet.dport = u16::from_be(ports.dst).into();
        Some(())
    }

    /// Only messages that cannot have crossed a router count, or anyone could bypass the policy.
    #[inline(always)]
    fn is_neighbor_message(&self, icmp_type: u8) -> bool {
        let packet = &*self.packet;
        let link_local_source = packet.src.high >> 54 == 0xFE80 >> 6;
        let link_multicast = packet.dst.high >> 48 == 0xFF02;
        let hop_limit = bytemuck::bytes_of(&packet.ip_header)[offset_of!(Ipv6, hop_limit)];
        packet.traits == Packet::IPV6
            && packet.proto == u32::from(proto::ICMPV6)
            && match icmp_type {
                133..=137 => hop_limit == 255,
                130..=132 | 143 => link_local_source || link_multicast,
                _ => false,
            }
    }
}
