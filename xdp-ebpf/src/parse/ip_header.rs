//! What the fast parsers need of IPv4 and IPv6 headers alike.

use core::mem::offset_of;

use bytemuck::Pod;
use xdpd_abi::context::{Address, Packet};

use super::headers::{Extension, Ipv4, Ipv6, ether};
use crate::sys::frame::View;

/// An IP header without options or extensions.
pub trait Header: Pod {
    const FAMILY: u32;
    const ETHER_TYPE: u16;
    const PROTO_OFFSET: usize;
    /// The length of the extra header that a fragment has after this one.
    const FRAGMENT_HEADER: u64;
    /// An array with the size of this header plus two ports.
    type WithPorts: Pod;

    /// The length with the payload. `None` if the header has options or the wrong version.
    fn total_length(&self) -> Option<u64>;
    fn addresses(&self) -> (Address, Address);
    /// Whether the packet is unfragmented, as far as this header shows.
    fn is_whole(&self) -> bool;
    fn fragment_id(headers: &View<'_, Self::WithPorts>) -> u32;
}

impl Header for Ipv4 {
    const FAMILY: u32 = Packet::IPV4;
    const ETHER_TYPE: u16 = ether::IPV4;
    const PROTO_OFFSET: usize = offset_of!(Self, proto);
    const FRAGMENT_HEADER: u64 = 0;
    type WithPorts = [u32; 6];

    #[inline(always)]
    fn total_length(&self) -> Option<u64> {
        (self.version_and_length == Self::WITHOUT_OPTIONS)
            .then_some(u16::from_be(self.total_length).into())
    }

    #[inline(always)]
    fn addresses(&self) -> (Address, Address) {
        (Address::v4(self.src), Address::v4(self.dst))
    }

    #[inline(always)]
    fn is_whole(&self) -> bool {
        !self.is_fragment()
    }

    #[inline(always)]
    fn fragment_id(headers: &View<'_, Self::WithPorts>) -> u32 {
        headers.start::<Self>().id.into()
    }
}

impl Header for Ipv6 {
    const FAMILY: u32 = Packet::IPV6;
    const ETHER_TYPE: u16 = ether::IPV6;
    const PROTO_OFFSET: usize = offset_of!(Self, next_header);
    const FRAGMENT_HEADER: u64 = size_of::<Extension>() as u64;
    type WithPorts = [u32; 11];

    #[inline(always)]
    fn total_length(&self) -> Option<u64> {
        let payload = u64::from(u16::from_be(self.payload_length));
        self.has_valid_version().then_some(size_of::<Self>() as u64 + payload)
    }

    #[inline(always)]
    fn addresses(&self) -> (Address, Address) {
        (Address::v6(self.src), Address::v6(self.dst))
    }

    #[inline(always)]
    fn is_whole(&self) -> bool {
        true
    }

    #[inline(always)]
    fn fragment_id(headers: &View<'_, Self::WithPorts>) -> u32 {
        headers.get::<Extension>(size_of::<Self>() as u64).map_or(0, |header| header.id)
    }
}
