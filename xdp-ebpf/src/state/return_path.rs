//! Learns from the kernel's own SYN-ACKs which MSS and MAC addresses a SYN cookie has to have.

use aya_ebpf::programs::TcContext;
use bytemuck::Zeroable;
use xdpd_abi::context::{Address, Context, Packet};
use xdpd_abi::fields::NO_SHORT;
use xdpd_abi::return_paths::{
    LOWEST_MSS_LIFETIME, LOWEST_SHARED_MSS, PATH_LIFETIME, RENEWAL_AGE, RENEWAL_SHARE,
    RETURN_PATH_SLOTS, ReturnPath, RouteKey, StoredPath, route_class,
};
use xdpd_abi::tables::Selector;

use super::sockets::fill_query;
use super::table;
use crate::hash;
use crate::parse::fields::tcp;
use crate::parse::headers::{option, swapped};
use crate::sys::barriers::{hide_from_compiler, reload};
use crate::sys::buffer::Buffer;
use crate::sys::frame::{Frame, device_and_segments, device_mtu, offloaded_vlan};
use crate::sys::kernel::{Route, RouteQuery, find_route, random};
use crate::sys::maps::{RETURN_PATHS, ROLES, Values, find_route_class};
use crate::sys::masks::mask_if_zero;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::{Slot, member};
use crate::sys::tables::interface;

/// Where the options start in a TCP header.
const OPTIONS_OFFSET: u64 = 20;

/// What a SYN and its SYN-ACK have in common.
struct Handshake<'p> {
    local: &'p Address,
    local_port: &'p u32,
    client: &'p Address,
    is_ipv6: bool,
    /// The interface's slot. A bond and its members have the same one.
    interface: u32,
    /// The outermost tag's id, or `NO_SHORT`.
    vlan: u32,
    /// The MAC address that the SYN comes from, or that the SYN-ACK goes to.
    neighbor: u64,
}

impl Handshake<'_> {
    /// The key of this handshake's return path. `None` if the daemon knows no route to the client.
    #[inline(always)]
    fn key(&self) -> Option<u64> {
        let vlan = self.vlan & !(mask_if_zero((self.vlan ^ NO_SHORT).into()) as u32);
        let link = hide_from_compiler(u64::from(self.interface) << 32 | u64::from(vlan) << 16);
        let client = [self.client.high, self.client.low];
        let class = find_route_class(&RouteKey::new(self.is_ipv6, client, 128))?;
        let only_with = |flag: u64, value: u64| value & !mask_if_zero(class & flag);
        let client = Address {
            high: only_with(route_class::ON_LINK, reload(&self.client.high)),
            low: only_with(route_class::ON_LINK, reload(&self.client.low)),
        };
        let neighbor = only_with(route_class::SAME_NEIGHBOR, self.neighbor);
        let route = hash::source(client, class ^ neighbor);
        Some(hash::source(*self.local, route ^ link ^ u64::from(reload(self.local_port))))
    }
}

#[inline(always)]
fn mac_number([first, second, third]: [u16; 3]) -> u64 {
    u64::from(first) << 32 | u64::from(second) << 16 | u64::from(third)
}

#[inline(always)]
fn slot_of(key: u64) -> Option<Slot<StoredPath>> {
    RETURN_PATHS.slot((key >> 32) as u32 % RETURN_PATH_SLOTS)
}

/// `None` if the slot holds another path, or is being written.
#[inline(always)]
fn load(slot: Slot<StoredPath>, key: u64) -> Option<ReturnPath> {
    let word = |position| slot.wrapping(position).load();
    let words @ [first, second, third] = [word(0), word(1), word(2)];
    (word(3) == key ^ first ^ second ^ third).then(|| bytemuck::cast(words))
}

#[inline(always)]
fn store(slot: Slot<StoredPath>, key: u64, path: ReturnPath) {
    let [first, second, third]: [u64; 3] = bytemuck::cast(path);
    slot.wrapping(0).store(first);
    slot.wrapping(1).store(second);
    slot.wrapping(2).store(third);
    slot.wrapping(3).store(key ^ first ^ second ^ third);
}

/// Records the return path of a SYN-ACK from one of the host's own listeners.
#[inline(always)]
pub fn learn(skb: &TcContext, syn_ack: &Packet) -> Option<()> {
    let (device, _) = device_and_segments(skb);
    let handshake = Handshake {
        interface: member!(ROLES.slot(device)?, ingress).load(),
        neighbor: mac_number(skb.copy(0)?),
        vlan: offloaded_vlan(skb).unwrap_or(syn_ack.vlan),
        local: &syn_ack.src,
        local_port: &syn_ack.sport,
        client: &syn_ack.dst,
        is_ipv6: syn_ack.traits & Packet::IPV6 != 0,
    };
    let key = handshake.key()?;
    let mss = mss_of(skb, syn_ack)?;
    let headers = if handshake.is_ipv6 { 60 } else { 40 };
    let send_limit = if u32::from(mss) + headers < device_mtu(skb) { mss } else { u16::MAX };
    let (slot, now) = (slot_of(key)?, table::now() as u32);
    let (mss, mss_seen_at) = match load(slot, key) {
        Some(old) if old.mss < mss && now.wrapping_sub(old.mss_seen_at) < LOWEST_MSS_LIFETIME => {
            (old.mss.max(LOWEST_SHARED_MSS).min(mss), old.mss_seen_at)
        }
        _ => (mss, now),
    };
    store(slot, key, ReturnPath { macs: skb.copy(0)?, mss, send_limit, seen_at: now, mss_seen_at });
    Some(())
}

/// The MSS is the first option unless the segment has a TCP signature, which no cookie can have.
#[inline(always)]
fn mss_of(skb: &TcContext, syn_ack: &Packet) -> Option<u16> {
    let [kind, length, high, low] =
        skb.copy(u64::from(syn_ack.transport_offset) + OPTIONS_OFFSET)?;
    (tcp(syn_ack).length() > OPTIONS_OFFSET && kind == option::MSS && length == 4)
        .then(|| u16::from_be_bytes([high, low]))
}

global_fn! {
    /// Puts the MSS and the MAC addresses for a SYN's reply into the context. The MSS is zero if
    /// the kernel has sent no SYN-ACK on this path recently. A challenge needs only the MAC
    /// addresses, and takes a path of any age.
    pub fn look_up as xdpd_return_path(frame: &Frame, context: &mut Context, takes_any_age) {
        if !on!(uses.syncookies) {
            return 0;
        }
        context.inspection.syn_ack_mss = 0;
        if let Some(path) = recent_path(frame, context, takes_any_age != 0) {
            let inspection = &mut context.inspection;
            inspection.syn_ack_macs = path.macs;
            (inspection.syn_ack_mss, inspection.send_limit) = (path.mss, path.send_limit);
        } else if on!(uses.challenges) && takes_any_age != 0 {
            route_back(frame, context);
        }
        0
    }
}

/// On a router, a challenge goes to the next hop towards the client, if that is on the same link.
/// The packet may have come from a balancer, which would not pass the challenge on.
#[inline(always)]
fn route_back(frame: &Frame, context: &mut Context) {
    let (packet, query) = (&context.packet, &mut RouteQuery::zeroed());
    fill_query(query, frame, packet, [packet.dst, packet.src], [packet.dport, packet.sport]);
    if packet.vlan == NO_SHORT
        && find_route(frame, query) == Route::Complete
        && query.device == frame.device()
    {
        // Any MSS but zero says that there is a path.
        (context.inspection.syn_ack_macs, context.inspection.syn_ack_mss) =
            (swapped(query.macs), 1);
    }
}

#[inline(always)]
fn recent_path(frame: &Frame, context: &Context, takes_any_age: bool) -> Option<ReturnPath> {
    let syn = &context.packet;
    let handshake = Handshake {
        neighbor: mac_number(frame.get(6)?),
        interface: interface(Selector(context.selector)).slot,
        vlan: syn.vlan,
        local: &syn.dst,
        local_port: &syn.dport,
        client: &syn.src,
        is_ipv6: syn.traits & Packet::IPV6 != 0,
    };
    let key = handshake.key()?;
    let now = table::now() as u32;
    let path = load(slot_of(key)?, key)?;
    // The age can be negative, since another CPU may have read a later tick.
    let age = (now.wrapping_sub(path.seen_at) as i32).unsigned_abs();
    let is_used =
        age < RENEWAL_AGE || age < PATH_LIFETIME && !random().is_multiple_of(RENEWAL_SHARE);
    (takes_any_age || is_used).then_some(path)
}
