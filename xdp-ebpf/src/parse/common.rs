//! The short way for nearly all traffic: whole TCP and UDP packets with plain headers.
//!
//! It decides nothing. Whatever it is unsure of, it leaves to [`super::any`].

use xdpd_abi::tables::{NO_BYTE, NO_SHORT};

use super::headers::{ETHERNET_LENGTH, Ipv4, Ipv6, Ports, Tag, Tcp, ether, proto};
use super::{Address, Packet, RareFields};
use crate::sys::frame::{Bytes, Frame};
use crate::sys::settings::on;
use crate::sys::tables::Tables;

/// Returns where the IP packet ends, which the caller has to hold against the frame's length.
#[inline(always)]
pub fn parse(tables: Tables, frame: Frame, packet: &mut Packet) -> Option<u64> {
    let bytes = frame.first_buffer();
    let mut link = Link { ether_type: bytes.get(12)?, length: ETHERNET_LENGTH, vlan: NO_SHORT };
    if link.ether_type == ether::VLAN {
        let tag: Tag = bytes.get(ETHERNET_LENGTH)?;
        link = Link { ether_type: tag.ether_type, length: ETHERNET_LENGTH + 4, vlan: tag.id() };
    }
    let bytes = bytes.after(link.length);
    // Each value is blurred, so that the verifier follows one path from here and not eight.
    let zero = tables.blur(0);
    let blur = |address: Address| Address { high: address.high ^ zero, low: address.low ^ zero };

    let (protocol, header, length) = if link.ether_type == ether::IPV4 {
        let ip: Ipv4 = bytes.get(0)?;
        if ip.version_and_length != Ipv4::WITHOUT_OPTIONS || ip.is_fragment() {
            return None;
        }
        packet.traits = Packet::IPV4 ^ zero;
        (packet.src, packet.dst) = (blur(Address::v4(ip.src)), blur(Address::v4(ip.dst)));
        let length = u16::from_be(ip.total_length);
        link.fill_rare(packet, zero, length.into(), ip.ttl);
        (ip.proto, size_of::<Ipv4>() as u64, u64::from(length))
    } else if link.ether_type == ether::IPV6 {
        let ip: Ipv6 = bytes.get(0)?;
        if !ip.has_its_version() {
            return None;
        }
        packet.traits = Packet::IPV6 ^ zero;
        (packet.src, packet.dst) = (blur(Address::v6(ip.src)), blur(Address::v6(ip.dst)));
        link.fill_rare(packet, zero, ip.length(), ip.hop_limit);
        let header = size_of::<Ipv6>() as u64;
        (ip.next_header, header, header + u64::from(u16::from_be(ip.payload_length)))
    } else {
        return None;
    };
    if length < header + 8 {
        return None;
    }
    let ports = transport(bytes.after(header), protocol, length - header, packet, zero)?;
    packet.proto = u64::from(protocol) ^ zero;
    (packet.sport, packet.dport) = (u16::from_be(ports.src).into(), u16::from_be(ports.dst).into());
    packet.payload = (link.length + header) ^ zero;
    Some(link.length + length)
}

struct Link {
    ether_type: u16,
    length: u64,
    vlan: u32,
}

impl Link {
    #[inline(always)]
    fn fill_rare(&self, packet: &mut Packet, zero: u64, length: u32, hop_limit: u8) {
        if on!(uses.rare_fields) {
            let zero = zero as u32;
            packet.rare = RareFields {
                vlan: self.vlan ^ zero,
                ether_type: u32::from(u16::from_be(self.ether_type)) ^ zero,
                length: length ^ zero,
                hop_limit: hop_limit.into(),
                tcp_flags: NO_BYTE ^ zero,
                icmp_type: NO_BYTE,
            };
        }
    }
}

#[inline(always)]
fn transport(
    bytes: Bytes,
    protocol: u8,
    length: u64,
    packet: &mut Packet,
    zero: u64,
) -> Option<Ports> {
    if protocol == proto::UDP {
        return bytes.get(0);
    }
    let tcp: Tcp = bytes.get(0)?;
    packet.rare.tcp_flags = u32::from(tcp.flags) ^ zero as u32;
    (protocol == proto::TCP && tcp.fits(length)).then_some(tcp.ports)
}
