//! Forwards by the kernel's routes. Whatever needs more thought is left to the kernel, unchanged.

use bytemuck::Zeroable;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::tables::{ActionKind, Selector};

use super::rewrite::swapped;
use crate::parse::fields::Flow;
use crate::parse::headers::{ETHERNET_LENGTH, Ipv4, Ipv6, ether, proto};
use crate::sys::barriers::store_now;
use crate::sys::buffer::Buffer;
use crate::sys::frame::Frame;
use crate::sys::kernel::{RouteQuery, find_route};
use crate::sys::maps::{ROUTES, redirect};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::interface;

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const IPV4_TTL: u64 = ETHERNET_LENGTH + 8;
const IPV6_HOP_LIMIT: u64 = ETHERNET_LENGTH + 7;

global_fn! {
    /// Zero if the packet is the kernel's.
    pub fn forward as xdpd_route(frame: &mut Frame, context: &mut Context) {
        (on!(uses.actions[ActionKind::Route as usize]) && route(frame, context).is_some()).into()
    }
}

#[inline(always)]
fn route(frame: &mut Frame, context: &mut Context) -> Option<()> {
    // A tagged frame belongs to a VLAN device, and one for another MAC to someone else.
    let ([a, b, c, _], ether_type): ([u16; 4], u16) = (frame.read(0)?, frame.read(12)?);
    let (own, packet) = (interface(Selector(context.selector)), &context.packet);
    if a != own.mac[0] || b != own.mac[1] || c != own.mac[2] {
        return None;
    }
    // Cleared as a whole: the compiler would clear only the unused part, with misaligned stores.
    let query = &mut RouteQuery::zeroed();
    store_now(query);
    (query.proto, query.device) = (packet.proto as u8, own.index);
    (query.sport, query.dport) = ((packet.sport as u16).to_be(), (packet.dport as u16).to_be());
    match ether_type {
        ether::IPV4 => describe_ipv4(frame.read(ETHERNET_LENGTH)?, query)?,
        ether::IPV6 => describe_ipv6(frame.read(ETHERNET_LENGTH)?, query)?,
        _ => return None,
    }
    if packet.is(Packet::MALFORMED) || !find_route(frame, query) {
        return None;
    }
    context.trace.member = query.device;
    // For an explanation, the daemon knows which devices a config that is being tried would have.
    if !redirect(&ROUTES, query.device) && !on!(test_run.on) {
        return None;
    }
    if ether_type == ether::IPV4 {
        let [ttl_and_proto, checksum]: [u16; 2] = frame.read(IPV4_TTL)?;
        // The TTL is the high byte of its word, so the sum falls by 0x100 (RFC 1624).
        let checksum = u32::from(u16::from_be(checksum)) + 0x100;
        let checksum = (checksum + u32::from(checksum >= 0xFFFF)) as u16;
        frame.write(IPV4_TTL, [(u16::from_be(ttl_and_proto) - 0x100).to_be(), checksum.to_be()]);
    } else {
        frame.write(IPV6_HOP_LIMIT, frame.read::<u8>(IPV6_HOP_LIMIT)? - 1);
    }
    frame.write(0, swapped(query.macs)).then_some(())
}

#[inline(always)]
fn describe_ipv4(ip: Ipv4, query: &mut RouteQuery) -> Option<()> {
    // The lookup does not check the source, as the kernel's own forwarding does.
    let is_martian = matches!(ip.src.to_ne_bytes()[0], 0 | 127 | 224..);
    if ip.version_and_length != Ipv4::WITHOUT_OPTIONS || ip.ttl <= 1 || is_martian {
        return None;
    }
    (query.family, query.length) = (AF_INET, u16::from_be(ip.total_length));
    query.class = u32::from_ne_bytes([ip.service, 0, 0, 0]);
    (query.src, query.dst) = ([ip.src.into(), 0], [ip.dst.into(), 0]);
    Some(())
}

#[inline(always)]
fn describe_ipv6(ip: Ipv6, query: &mut RouteQuery) -> Option<()> {
    // The unspecified address and the loopback one start with 64 zeros.
    if ip.next_header == proto::HOP_BY_HOP || ip.hop_limit <= 1 || ip.src[0] == 0 {
        return None;
    }
    (query.family, query.length) = (AF_INET6, ip.length() as u16);
    query.class = ip.version & 0x0FFF_FFFF_u32.to_be();
    (query.src, query.dst) = (ip.src, ip.dst);
    Some(())
}
