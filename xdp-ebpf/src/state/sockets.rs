//! Asks the kernel which of this host's sockets a packet is for.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN};
use bytemuck::Zeroable;
use xdpd_abi::context::{Address, Context, Packet};
use xdpd_abi::fields::Field;
use xdpd_abi::tables::{Interface, Selector};

use crate::parse::fields::{Flow, tcp};
use crate::parse::headers::proto;
use crate::sys::frame::Frame;
use crate::sys::kernel::{AF_INET, AF_INET6, Route, RouteQuery, find_route};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::sockets::{Handshake, Socket};
use crate::sys::tables::interface;

/// A connected UDP socket has this state too.
pub const CONNECTED: u32 = BPF_TCP_ESTABLISHED;
pub const LISTENING: u32 = BPF_TCP_LISTEN;

#[derive(Clone, Copy, PartialEq)]
pub enum Seek {
    Receiver,
    /// The TCP listener on the destination port, even if a connection with these ports exists.
    Listener,
    /// The socket that sent the packet which an ICMP error quotes.
    Sender,
}

#[inline(always)]
pub fn find(frame: &Frame, context: &mut Context, seek: Seek) -> Option<Socket> {
    let Context { packet, inner, inspection, .. } = context;
    let scratch = &mut inspection.header;
    let is_tcp = |packet: &Packet| packet.proto == proto::TCP.into();
    let addresses = [packet.src, packet.dst];
    match seek {
        Seek::Receiver => {
            look_up(frame, scratch, packet, addresses, [packet.sport, packet.dport], is_tcp(packet))
        }
        Seek::Listener => look_up(frame, scratch, packet, addresses, [0, packet.dport], true),
        Seek::Sender => sender_of(frame, scratch, inner, is_tcp(inner)),
    }
}

/// The socket that sent a packet, found by looking up the reversed tuple.
#[inline(always)]
pub fn sender_of(
    program: &impl EbpfContext,
    scratch: &mut [u32; 10],
    packet: &Packet,
    is_tcp: bool,
) -> Option<Socket> {
    look_up(
        program,
        scratch,
        packet,
        [packet.dst, packet.src],
        [packet.dport, packet.sport],
        is_tcp,
    )
}

#[inline(always)]
fn look_up(
    program: &impl EbpfContext,
    scratch: &mut [u32; 10],
    packet: &Packet,
    [remote, local]: [Address; 2],
    [remote_port, local_port]: [u32; 2],
    is_tcp: bool,
) -> Option<Socket> {
    let ports = (remote_port << 16 | local_port & 0xFFFF).to_be();
    if packet.is(Packet::IPV4) {
        let tuple = scratch.first_chunk_mut()?;
        *tuple = [remote.high.swap_bytes() as u32, local.high.swap_bytes() as u32, ports];
        return Socket::find::<3>(program, tuple, is_tcp);
    }
    (*scratch.first_chunk_mut()?, scratch[8]) = (wire_addresses(remote, local), ports);
    Socket::find::<9>(program, scratch.first_chunk()?, is_tcp)
}

#[inline(always)]
fn wire_addresses(one: Address, other: Address) -> [u32; 8] {
    bytemuck::cast([one.high, one.low, other.high, other.low].map(u64::to_be))
}

/// The socket's `TCP_*` state, or zero if there is no socket.
#[inline(always)]
pub fn state_of(frame: &Frame, context: &mut Context, seek: Seek) -> u32 {
    find(frame, context, seek).map_or(0, |socket| socket.state())
}

/// Copies the headers for making or checking a cookie. `edit` may change the copied TCP header.
#[inline(always)]
pub fn handshake<'c>(
    frame: &Frame,
    context: &'c mut Context,
    edit: impl FnOnce(&mut [u8; 80]),
) -> Option<Handshake<'c>> {
    let Context { packet, inspection, .. } = context;
    let (ip, tcp_length) = (&mut inspection.header, tcp(packet).length());
    // Of the IP header, the kernel reads only the version and the addresses.
    let addresses = wire_addresses(packet.src, packet.dst);
    match packet.is(Packet::IPV4) {
        true => (ip[0], ip[3], ip[4]) = (0x45, addresses[0], addresses[4]),
        false => (ip[0], *ip.last_chunk_mut()?) = (0x60, addresses),
    }
    // A flood's SYN usually has no option but the MSS, so it can be copied without a helper.
    let offset = packet.transport_offset.into();
    match frame.get_at::<[u64; 3]>(offset).filter(|short| tcp_length <= size_of_val(short) as u64) {
        Some(short) => *inspection.tcp.first_chunk_mut::<24>()? = bytemuck::cast(short),
        None => frame.copy_into(offset, &mut inspection.tcp, tcp_length).then_some(())?,
    }
    edit(&mut inspection.tcp);
    Some(Handshake { ip, tcp: &inspection.tcp, tcp_length })
}

global_fn! {
    /// Whether the packet is routed to another host. Such a packet still finds a wildcard socket.
    pub fn is_forwarded as xdpd_is_forwarded(frame: &Frame, context: &mut Context) {
        if !on!(uses.fields[Field::State as usize]) && !on!(uses.syncookies) {
            return 0;
        }
        has_route(frame, &context.packet).into()
    }
}

/// [`is_forwarded`] for a caller in the fast path, where each global function costs instructions.
#[inline(always)]
pub fn has_route(frame: &Frame, packet: &Packet) -> bool {
    let query = &mut RouteQuery::zeroed();
    fill_query(query, frame, packet, [packet.src, packet.dst], [packet.sport, packet.dport]);
    find_route(frame, query) != Route::Other
}

/// Asks for the route of a packet with these addresses and ports, each from its source.
#[inline(always)]
pub fn fill_query(
    query: &mut RouteQuery,
    frame: &Frame,
    packet: &Packet,
    [src, dst]: [Address; 2],
    [sport, dport]: [u32; 2],
) {
    query.family = if packet.is(Packet::IPV4) { AF_INET } else { AF_INET6 };
    (query.proto, query.device) = (packet.proto as u8, frame.device());
    (query.sport, query.dport) = ((sport as u16).to_be(), (dport as u16).to_be());
    query.src = [src.high.to_be(), src.low.to_be()];
    query.dst = [dst.high.to_be(), dst.low.to_be()];
}

/// Whether the packet only passes through this host: by a route, a bridge or a `forward:`.
#[inline(always)]
pub fn is_for_another_host(frame: &Frame, context: &mut Context) -> bool {
    is_for_another_mac(frame, context) || is_forwarded(frame, context) != 0
}

#[inline(always)]
pub fn is_for_another_mac(frame: &Frame, context: &Context) -> bool {
    let Interface { mac, routing, .. } = interface(Selector(context.selector));
    let differs = |[a, b, c]: [u16; 3]| (a ^ mac[0] | b ^ mac[1] | c ^ mac[2]) != 0;
    routing & Interface::CARRIES_OTHERS != 0 && frame.get(0).is_some_and(differs)
}
