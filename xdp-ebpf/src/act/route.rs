//! The `route` action. It passes any packet that the kernel might not forward in the same way.
//!
//! `bpf_fib_lookup` only finds the route. The checks of `ip_rcv` and `ip_forward` are made here.

use bytemuck::Zeroable;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::ledger::{Vlan, next_hop_flag, route_key};
use xdpd_abi::tables::{ActionKind, Interface, Selector};

use crate::parse::fields::Flow;
use crate::parse::headers::{
    ETHERNET_LENGTH, Ipv4, Ipv6, MIN_FRAME, ether, folded, proto, swapped,
};
use crate::sys::barriers::{hide_from_compiler, store_now};
use crate::sys::frame::Frame;
use crate::sys::kernel::{AF_INET, AF_INET6, Route, RouteQuery, find_route, is_free_of_ipsec};
use crate::sys::maps::{NEXT_HOPS, ROUTE_SUMMARY, ROUTES, VLANS, Values, redirect};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::member;
use crate::sys::tables::interface;

/// Until the daemon has read the routes' MTUs, only packets up to this size are forwarded.
const SMALL_PACKET: u16 = 552;
const TAG_LENGTH: u64 = 4;
/// Offsets in the IP header.
const IPV4_TTL: u64 = 8;
const IPV6_HOP_LIMIT: u64 = 7;

global_fn! {
    /// Returns zero if the packet is left, unchanged, to the kernel.
    pub fn forward as xdpd_route(frame: &mut Frame, context: &mut Context) {
        (on!(uses.actions[ActionKind::Route as usize]) && route(frame, context).is_some()).into()
    }
}

/// The device that a frame is for, and where its IP header starts.
#[derive(Clone, Copy)]
struct Ingress {
    index: u32,
    routing: u16,
    ether_type: u16,
    start: u64,
}

/// `None` for a frame with another MAC address, or with a tag that no VLAN device has.
#[inline(always)]
fn ingress_of(frame: &Frame, interface: &Interface) -> Option<Ingress> {
    let ([a, b, c], ether_type): ([u16; 3], u16) = (frame.get(0)?, frame.get(12)?);
    let (ingress, mac) = if ether::is_tag(ether_type) {
        let vlan = VLANS.slot(Vlan::arrival_key(interface.slot, frame.get(12)?))?;
        let (index, routing) = (member!(vlan, index).load(), member!(vlan, routing).load());
        let mac = member!(vlan, mac).load();
        (
            Ingress {
                index,
                routing,
                ether_type: frame.get(12 + TAG_LENGTH)?,
                start: ETHERNET_LENGTH + TAG_LENGTH,
            },
            mac,
        )
    } else {
        let Interface { index, mac, routing, .. } = *interface;
        (Ingress { index, routing, ether_type, start: ETHERNET_LENGTH }, mac)
    };
    (a == mac[0] && b == mac[1] && c == mac[2]).then_some(ingress)
}

#[inline(always)]
fn route(frame: &mut Frame, context: &mut Context) -> Option<()> {
    let (ingress, packet) =
        (ingress_of(frame, interface(Selector(context.selector)))?, &context.packet);
    if packet.is(Packet::MALFORMED | Packet::NEIGHBOR) {
        return None;
    }
    let query = &mut RouteQuery::zeroed();
    fill_query(frame, packet, ingress, query)?;
    let length = query.length;
    if !is_linear_without_trailer(frame, packet, ingress, length)
        || find_route(frame, query) != Route::Complete
    {
        return None;
    }
    let (egress, macs) = (query.device, query.macs);
    fits_route_mtus(egress, length).then_some(())?;
    if ingress.ether_type == ether::IPV4 {
        fill_query(frame, packet, ingress, query)?;
        is_valid_source(frame, ingress, egress, query).then_some(())?;
    }
    is_free_of_ipsec(frame).then_some(())?;
    let has_vlans = interface(Selector(context.selector)).routing & Interface::HAS_VLANS != 0;
    let vlan = has_vlans.then(|| VLANS.slot(egress)).flatten();
    let (device, tag) =
        vlan.map_or((egress, 0), |vlan| (member!(vlan, parent).load(), member!(vlan, tag).load()));
    context.trace.member = device;
    // In `explain`, the egress device may not be in the map yet, so the daemon checks it instead.
    if !on!(test_run.on) {
        redirect(&ROUTES, route_key(device, context.arrival.is_generic())).then_some(())?;
        note_next_hop(macs[2]);
    }
    let start = if tag == 0 { ETHERNET_LENGTH } else { ETHERNET_LENGTH + TAG_LENGTH };
    (start == ingress.start || frame.move_start(ingress.start.wrapping_sub(start) as i32))
        .then_some(())?;
    decrement_ttl(frame, start, ingress.ether_type)?;
    (frame.write(0, swapped(macs)) && (tag == 0 || frame.write(12, tag))).then_some(())
}

#[inline(always)]
fn fill_query(
    frame: &Frame,
    packet: &Packet,
    ingress: Ingress,
    query: &mut RouteQuery,
) -> Option<()> {
    // Clear all of it now. The compiler would clear only the unused part, with misaligned stores.
    *query = RouteQuery::zeroed();
    store_now(query);
    (query.proto, query.device) = (packet.proto as u8, ingress.index);
    // The kernel's routing rules and multipath hashes ignore the ports of every fragment.
    if !packet.is(Packet::FRAGMENT) {
        (query.sport, query.dport) = ((packet.sport as u16).to_be(), (packet.dport as u16).to_be());
    }
    match ingress.ether_type {
        ether::IPV4 if ingress.routing & Interface::ROUTES_IPV4 != 0 => {
            fill_ipv4(frame.get_at(ingress.start)?, query)
        }
        ether::IPV6 if ingress.routing & Interface::ROUTES_IPV6 != 0 => {
            fill_ipv6(frame.get_at(ingress.start)?, query)
        }
        _ => None,
    }
}

#[inline(always)]
fn fill_ipv4(words: [u32; 5], query: &mut RouteQuery) -> Option<()> {
    let ip: Ipv4 = bytemuck::cast(words);
    let is_special = |address: u32| matches!(address.to_ne_bytes()[0], 0 | 127 | 224..);
    let sum = words.iter().fold(0, |sum, &word| sum + u64::from(word));
    if ip.version_and_length != Ipv4::WITHOUT_OPTIONS
        || ip.ttl <= 1
        || is_special(ip.src)
        || is_special(ip.dst)
        || folded(folded(folded(sum))) != 0xFFFF
    {
        return None;
    }
    (query.family, query.length) = (AF_INET, u16::from_be(ip.total_length));
    query.class = u32::from_ne_bytes([ip.service, 0, 0, 0]);
    (query.src, query.dst) = ([ip.src.into(), 0], [ip.dst.into(), 0]);
    Some(())
}

#[inline(always)]
fn fill_ipv6(ip: Ipv6, query: &mut RouteQuery) -> Option<()> {
    // The unspecified address and the loopback address both start with 64 zero bits.
    if ip.next_header == proto::HOP_BY_HOP || ip.hop_limit <= 1 || ip.src[0] == 0 {
        return None;
    }
    (query.family, query.length) = (AF_INET6, ip.length() as u16);
    query.class = ip.version & 0x0FFF_FFFF_u32.to_be();
    (query.src, query.dst) = (ip.src, ip.dst);
    Some(())
}

/// Other frames are left to the kernel: it strips bytes after the IP packet, and many drivers
/// cannot send a multi-buffer frame.
#[inline(always)]
fn is_linear_without_trailer(
    frame: &Frame,
    packet: &Packet,
    ingress: Ingress,
    ip_length: u16,
) -> bool {
    let length = u64::from(packet.frame_length);
    length == frame.first_buffer_length()
        && length <= ingress.start + u64::from(ip_length).max(MIN_FRAME - ETHERNET_LENGTH)
}

#[inline(always)]
fn fits_route_mtus(egress: u32, length: u16) -> bool {
    let Some(summary) = ROUTE_SUMMARY.slot(0) else { return false };
    match member!(summary, mtus).wrapping(hide_from_compiler(egress.into()) as usize).load() {
        0 => length <= SMALL_PACKET,
        mtu => length <= mtu,
    }
}

/// The kernel's validation of an IPv4 source, including `rp_filter`, by a reverse route lookup.
#[inline(always)]
fn is_valid_source(frame: &Frame, ingress: Ingress, egress: u32, query: &mut RouteQuery) -> bool {
    let network = hide_from_compiler(u16::from_be(query.src[0] as u16).into());
    let bits = ROUTE_SUMMARY
        .slot(0)
        .map(|summary| member!(summary, foreign).wrapping(network as usize / 8).load());
    let is_foreign = bits.unwrap_or(0) >> (network % 8) & 1 != 0;
    if is_foreign && ingress.routing & Interface::ROUTED_SOURCES == 0 {
        return true;
    }
    (query.src, query.dst) = (query.dst, query.src);
    (query.sport, query.dport) = (query.dport, query.sport);
    (query.device, query.length) = (egress, 0);
    find_route(frame, query) != Route::Other
        && (ingress.routing & Interface::STRICT_SOURCES == 0 || query.device == ingress.index)
}

/// Flags a next hop for the daemon to probe: the kernel revalidates only neighbours that it uses.
#[inline(always)]
fn note_next_hop(mac_end: u32) {
    if let Some(flags) = NEXT_HOPS.slot(0) {
        let flag = flags.wrapping(hide_from_compiler(next_hop_flag(mac_end) as u64) as usize);
        // Write only on a change, so that the cache line stays shared between CPUs.
        if flag.load() == 0 {
            flag.store(1);
        }
    }
}

#[inline(always)]
fn decrement_ttl(frame: &mut Frame, start: u64, ether_type: u16) -> Option<()> {
    let is_written = if ether_type == ether::IPV4 {
        let [ttl_and_proto, checksum]: [u16; 2] = frame.get_at(start + IPV4_TTL)?;
        // The TTL is the high byte of its word, so the sum falls by 0x100 (RFC 1624).
        let checksum = u32::from(u16::from_be(checksum)) + 0x100;
        let checksum = (checksum + u32::from(checksum >= 0xFFFF)) as u16;
        frame.write_at(
            start + IPV4_TTL,
            [(u16::from_be(ttl_and_proto) - 0x100).to_be(), checksum.to_be()],
        )
    } else {
        frame.write_at(start + IPV6_HOP_LIMIT, frame.get_at::<u8>(start + IPV6_HOP_LIMIT)? - 1)
    };
    is_written.then_some(())
}
