//! Answers a SYN with the listener's own SYN cookie, so that the kernel accepts the client's ACK.
//!
//! The kernel makes a cookie only while the listener's SYN queue is full, so XDP's cookies start
//! and stop with the flood. The SYN-ACK copies the MSS and the MAC addresses of the kernel's latest
//! SYN-ACK on the same route. If there was none, the kernel gets the SYN.

use aya_ebpf::bindings::BPF_TCP_NEW_SYN_RECV;
use xdpd_abi::context::{Context, Packet};
use xdpd_abi::inspection::{Checks, CookieOptions, Inspection, SynOptions};

use super::common::{is_unicast, tcp_header};
use crate::parse::fields::{Flow, tcp};
use crate::parse::headers::{flag, option};
use crate::state::return_path;
use crate::state::sockets::{self, LISTENING, Seek, is_forwarded};
use crate::sys::barriers::{not_unrolled, reload};
use crate::sys::frame::Frame;
use crate::sys::kernel::monotonic_nanoseconds;
use crate::sys::maps::{SHARED, Values};
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::member;
use crate::sys::tables::hide_from_verifier;

const TCP_HEADER: u32 = 20;
/// The SYN-ACK's window. It applies only until the socket exists and advertises its own.
const WINDOW: u32 = 29_200;
/// At most this many options are parsed, padding included. No TCP stack sends more in a SYN.
const MAX_OPTIONS: u64 = 12;
/// The kernel reads the client's window scale and SACK back from the low bits of our timestamp.
const OPTION_BITS: u32 = 0x3F;
const NO_SCALE: u32 = 0xF;
const SACK_BIT: u32 = 0x10;
const MAX_SCALE: u8 = 14;

pub enum Cookie {
    /// No cookie: the kernel gets the packet.
    None,
    Made,
    /// This SYN is already in the SYN queue, and the kernel retransmits its own SYN-ACK. A cookie
    /// would have another sequence number.
    Repeated,
}

global_fn! {
    /// Returns a [`Cookie`].
    pub fn ask_for_cookie as xdpd_make_cookie(frame: &Frame, context: &mut Context) {
        // Making a cookie changes the kernel's counters, which `explain` must not do.
        if !on!(uses.syncookies) || on!(test_run.on) {
            return Cookie::None as u32;
        }
        make(frame, context).unwrap_or(Cookie::None) as u32
    }
}

#[inline(always)]
fn make(frame: &Frame, context: &mut Context) -> Option<Cookie> {
    let packet = &context.packet;
    let is_syn = packet.is(Packet::TCP) && tcp(packet).flags & flag::CONTROL == flag::SYN;
    if !is_syn || packet.is(Packet::FRAGMENT) || !is_unicast(frame, packet) {
        return None;
    }
    return_path::look_up(frame, context, 0);
    let mut socket = sockets::find(frame, context, Seek::Receiver)?;
    let is_repeated = socket.state() == BPF_TCP_NEW_SYN_RECV;
    if is_repeated {
        drop(socket);
        if reload(&context.inspection.syncookies) & u32::from(Checks::NO_REPEATS) != 0 {
            return Some(Cookie::Repeated);
        }
        socket = sockets::find(frame, context, Seek::Listener)?;
    }
    let mss = reload(&context.inspection.syn_ack_mss);
    // A repeated SYN gets no reply, so it needs no return path.
    (socket.state() == LISTENING && (mss != 0 || is_repeated)).then_some(())?;
    let send_limit = reload(&context.inspection.send_limit);
    let syn = sockets::handshake(frame, context, |header| clamp_mss(header, send_limit))?;
    let cookie = socket.make_cookie(&syn)?;
    let inspection = &mut context.inspection;
    let CookieOptions { has_timestamp, has_scale, .. } = allowed();
    inspection.has_usual_scale =
        (has_timestamp & has_scale != 0 && socket.has_usual_scale(&mut inspection.socket)).into();
    drop(socket);
    if is_forwarded(frame, context) != 0 {
        return None;
    }
    if is_repeated {
        return Some(Cookie::Repeated);
    }
    // Only now, since a SYN proof's number is kept in the same place.
    context.inspection.cookie = cookie;
    Some(Cookie::Made)
}

global_fn! {
    /// Whether a cookie from XDP would cost this client nothing that the kernel's own would give
    /// it. Without timestamps, either kind of cookie loses the window scale.
    pub fn is_cookie_harmless as xdpd_is_cookie_harmless(frame: &Frame, context: &mut Context) {
        if !on!(uses.challenges)
            || SHARED.slot(0).is_none_or(|shared| member!(shared, has_conntrack).load() != 0)
        {
            return 0;
        }
        if allowed().has_timestamp != 0 {
            return 1;
        }
        if sockets::handshake(frame, context, |_| {}).is_none() {
            return 0;
        }
        context.inspection.syn_options = SynOptions::default();
        read_options(&mut context.inspection, tcp(&context.packet).length());
        (reload(&context.inspection.syn_options).has_timestamp == 0).into()
    }
}

/// Lowers the client's MSS, which the cookie records as the limit on what the host sends. A
/// firewall's clamp would do that, but no firewall sees this SYN. Common stacks put the MSS first.
#[inline(always)]
fn clamp_mss(header: &mut [u8; 80], limit: u16) {
    if let Some([option::MSS, 4, high, low]) = header[TCP_HEADER as usize..].first_chunk_mut() {
        [*high, *low] = u16::from_be_bytes([*high, *low]).min(limit).to_be_bytes();
    }
}

#[inline(always)]
fn allowed() -> CookieOptions {
    bytemuck::cast(SHARED.slot(0).map_or(0, |shared| member!(shared, cookie_options).load()))
}

global_fn! {
    /// Builds the SYN-ACK's TCP header from the SYN in the context. Returns its length, or zero.
    pub fn write_syn_ack as xdpd_syn_ack(_frame: &Frame, context: &mut Context) {
        if !on!(uses.syncookies) {
            return 0;
        }
        let Context { packet, inspection, .. } = context;
        inspection.syn_options = SynOptions::default();
        if allowed().has_timestamp != 0 {
            read_options(inspection, tcp(packet).length());
        }
        let length = TCP_HEADER + 4 + write_more_options(inspection);
        let [high, low] = inspection.syn_ack_mss.to_be_bytes();
        let numbers = [inspection.cookie, u32::from_be(packet.transport_header[1]).wrapping_add(1)];
        let [a, b, c, d, _, mss, ..] = &mut inspection.reply;
        [*a, *b, *c, *d] = tcp_header(packet, numbers, flag::SYN | flag::ACK, WINDOW, length);
        *mss = u32::from_ne_bytes([option::MSS, 4, high, low]);
        length
    }
}

/// Builds a SYN proof's TCP header, and returns its length. The client will refuse it, so it needs
/// no options, and any sequence number does.
#[inline(always)]
pub fn write_syn_proof(Context { packet, inspection, .. }: &mut Context) -> u32 {
    let numbers = [inspection.cookie.rotate_left(16), inspection.cookie];
    let [a, b, c, d, ..] = &mut inspection.reply;
    [*a, *b, *c, *d] =
        tcp_header(packet, numbers, flag::SYN | flag::ACK, u16::MAX.into(), TCP_HEADER);
    TCP_HEADER
}

#[inline(always)]
fn read_options(Inspection { tcp, syn_options: found, .. }: &mut Inspection, end: u64) {
    let mut at = u64::from(TCP_HEADER);
    for _ in not_unrolled(MAX_OPTIONS) {
        let start = hide_from_verifier(at) as usize % 64;
        let Some(&[kind, length, a, b, c, d]) = tcp.get(start..).and_then(<[u8]>::first_chunk)
        else {
            return;
        };
        let length = if kind == option::NOP { 1 } else { length.max(2) };
        at += u64::from(length);
        if kind == option::END || hide_from_verifier(at) > end {
            return;
        }
        match (kind, length) {
            (option::SCALE, 3) => (found.has_scale, found.scale) = (1, a),
            (option::SACK, 2) => found.has_sack = 1,
            (option::TIMESTAMP, 10) => {
                (found.has_timestamp, found.timestamp) = (1, u32::from_ne_bytes([a, b, c, d]));
            }
            _ => {}
        }
        at = hide_from_verifier(at);
    }
}

/// Writes the options after the MSS, which all need timestamps. Returns their length.
#[inline(always)]
fn write_more_options(inspection: &mut Inspection) -> u32 {
    let (client, host) = (reload(&inspection.syn_options), allowed());
    if client.has_timestamp & host.has_timestamp == 0 {
        return 0;
    }
    let has_sack = client.has_sack & host.has_sack != 0;
    let has_scale = client.has_scale & host.has_scale != 0 && inspection.has_usual_scale != 0;
    let scale = if has_scale { client.scale.min(MAX_SCALE).into() } else { NO_SCALE };
    let bits = scale | if has_sack { SACK_BIT } else { 0 };
    // A timestamp from the future would make the client discard the socket's first segments.
    let now = (monotonic_nanoseconds() / 1_000_000) as u32;
    let timestamp = now.wrapping_sub(bits) & !OPTION_BITS | bits;
    let [first, second] = if has_sack { [option::SACK, 2] } else { [option::NOP; 2] };
    let [_, _, _, _, _, _, start, own, echo, scale, ..] = &mut inspection.reply;
    *start = u32::from_ne_bytes([first, second, option::TIMESTAMP, 10]);
    (*own, *echo) = (timestamp.to_be(), client.timestamp);
    if !has_scale {
        return 12;
    }
    *scale = u32::from_ne_bytes([option::NOP, option::SCALE, 3, host.scale]);
    16
}
