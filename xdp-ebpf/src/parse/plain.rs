//! The short way for nearly all traffic: whole TCP and UDP packets with plain headers.
//!
//! Nothing is copied: a field is read from the frame if the policy asks for it. This parser decides
//! nothing. Whatever it is unsure of, it leaves to [`super::any`].

use core::hint::cold_path;
use core::mem::offset_of;

use bytemuck::Pod;
use xdpd_abi::tables::{NO_BYTE, NO_SHORT};

use super::headers::{ETHERNET_LENGTH, Ipv4, Ipv6, Tag, Tcp, ether, proto};
use super::{Address, Fields, Packet, RareFields};
use crate::sys::frame::{Bytes, Frame, View};
use crate::sys::tables::Tables;

const UDP_LENGTH: u64 = 8;
const SHORTEST_FRAME: u64 = 60;

/// What follows the Ethernet header and one VLAN tag, if there is one.
#[derive(Clone, Copy)]
pub struct Link {
    pub ether_type: u16,
    rest: Bytes,
}

impl Link {
    #[inline(always)]
    pub fn of(bytes: Bytes) -> Option<Self> {
        let link = Self { ether_type: bytes.get(12)?, rest: bytes.after(ETHERNET_LENGTH) };
        if link.ether_type != ether::VLAN {
            return Some(link);
        }
        cold_path();
        let tag: Tag = link.rest.get(0)?;
        Some(Self { ether_type: tag.ether_type, rest: link.rest.after(size_of::<Tag>() as u64) })
    }
}

/// An IP header without options or extensions.
pub trait Header: Pod {
    const FAMILY: u64;
    const ETHER_TYPE: u16;
    const PROTO_OFFSET: usize;
    /// The header and the ports, as bytes.
    type WithPorts: Pod;

    /// Of the header and its payload. `None` if the header is not plain.
    fn total_length(&self) -> Option<u64>;
    fn addresses(&self) -> (Address, Address);
    /// As the fields `length` and `hop_limit` have them.
    fn length_and_hops(&self) -> (u32, u8);
}

impl Header for Ipv4 {
    const FAMILY: u64 = Packet::IPV4;
    const ETHER_TYPE: u16 = ether::IPV4;
    const PROTO_OFFSET: usize = offset_of!(Self, proto);
    type WithPorts = [u32; 6];

    #[inline(always)]
    fn total_length(&self) -> Option<u64> {
        (self.version_and_length == Self::WITHOUT_OPTIONS && !self.is_fragment())
            .then_some(u16::from_be(self.total_length).into())
    }

    #[inline(always)]
    fn addresses(&self) -> (Address, Address) {
        (Address::v4(self.src), Address::v4(self.dst))
    }

    #[inline(always)]
    fn length_and_hops(&self) -> (u32, u8) {
        (u16::from_be(self.total_length).into(), self.ttl)
    }
}

impl Header for Ipv6 {
    const FAMILY: u64 = Packet::IPV6;
    const ETHER_TYPE: u16 = ether::IPV6;
    const PROTO_OFFSET: usize = offset_of!(Self, next_header);
    type WithPorts = [u32; 11];

    #[inline(always)]
    fn total_length(&self) -> Option<u64> {
        let payload = u64::from(u16::from_be(self.payload_length));
        self.has_its_version().then_some(size_of::<Self>() as u64 + payload)
    }

    #[inline(always)]
    fn addresses(&self) -> (Address, Address) {
        (Address::v6(self.src), Address::v6(self.dst))
    }

    #[inline(always)]
    fn length_and_hops(&self) -> (u32, u8) {
        (self.length(), self.hop_limit)
    }
}

pub struct Plain<'a, H: Header> {
    frame: Frame,
    headers: View<H::WithPorts>,
    /// Holds only the trail until the fields are copied.
    room: &'a mut Packet,
}

impl<'a, H: Header> Plain<'a, H> {
    const HEADER: u64 = size_of::<H>() as u64;

    /// Also settles the frame's length.
    #[inline(always)]
    pub fn parse(frame: &mut Frame, link: Link, room: &'a mut Packet) -> Option<Self> {
        let headers = link.rest.view::<H::WithPorts>()?;
        let total = headers.start::<H>().total_length()?;
        let is_whole = match headers.byte(H::PROTO_OFFSET) as u8 {
            proto::UDP => total >= Self::HEADER + UDP_LENGTH,
            proto::TCP => {
                link.rest.get::<Tcp>(Self::HEADER)?.fits(total.checked_sub(Self::HEADER)?)
            }
            _ => false,
        };
        if !is_whole {
            return None;
        }
        // The first buffer is the whole frame if it ends with the IP packet, or with the padding
        // of a shortest frame.
        let present = link.rest.length();
        if total != present && (frame.length != SHORTEST_FRAME || total > present) {
            cold_path();
            let end = frame.length - present + total;
            *frame = frame.measured();
            if end > frame.length {
                return None;
            }
        }
        Some(Self { frame: *frame, headers, room })
    }

    #[inline(always)]
    fn header(&self) -> H {
        self.headers.start()
    }

    #[inline(always)]
    fn port(&self, offset: usize) -> u64 {
        let offset = size_of::<H>() + offset;
        self.headers.byte(offset) << 8 | self.headers.byte(offset + 1)
    }
}

impl<H: Header> Fields for Plain<'_, H> {
    #[inline(always)]
    fn is(&self, any_of: u64) -> bool {
        H::FAMILY & any_of != 0
    }

    #[inline(always)]
    fn is_malformed(&self) -> bool {
        false
    }

    #[inline(always)]
    fn src(&self) -> Address {
        self.header().addresses().0
    }

    #[inline(always)]
    fn dst(&self) -> Address {
        self.header().addresses().1
    }

    #[inline(always)]
    fn proto(&self) -> u64 {
        self.headers.byte(H::PROTO_OFFSET)
    }

    #[inline(always)]
    fn sport(&self) -> u64 {
        self.port(0)
    }

    #[inline(always)]
    fn dport(&self) -> u64 {
        self.port(2)
    }

    #[inline(always)]
    fn vlan(&self) -> u64 {
        let id = match self.frame.first_buffer().get::<[u16; 3]>(12) {
            Some([ether::VLAN, control, ether_type]) => Tag { control, ether_type }.id(),
            _ => NO_SHORT,
        };
        Tables::get().blur(id.into())
    }

    #[inline(always)]
    fn ether_type(&self) -> u64 {
        u16::from_be(H::ETHER_TYPE).into()
    }

    #[inline(always)]
    fn length(&self) -> u64 {
        Tables::get().blur(self.header().length_and_hops().0.into())
    }

    #[inline(always)]
    fn hop_limit(&self) -> u64 {
        self.header().length_and_hops().1.into()
    }

    #[inline(always)]
    fn tcp_flags(&self) -> u64 {
        let flags = match self.headers.onwards(self.frame).get::<Tcp>(Self::HEADER) {
            Some(tcp) if self.proto() == u64::from(proto::TCP) => tcp.flags.into(),
            _ => NO_BYTE,
        };
        Tables::get().blur(flags.into())
    }

    #[inline(always)]
    fn icmp_type(&self) -> u64 {
        NO_BYTE.into()
    }

    #[inline(always)]
    fn trail(&mut self) -> &mut u64 {
        &mut self.room.trail
    }

    #[inline(always)]
    fn copied(&mut self) -> &mut Packet {
        *self.room = Packet {
            traits: H::FAMILY,
            src: self.src(),
            dst: self.dst(),
            proto: self.proto(),
            sport: self.sport(),
            dport: self.dport(),
            payload: self.headers.offset_in(self.frame) + Self::HEADER,
            trail: self.room.trail,
            rare: RareFields::default(),
        };
        self.room
    }
}
