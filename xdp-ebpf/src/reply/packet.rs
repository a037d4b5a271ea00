//! Overwrites a packet with its reply, and keeps its VLAN tags.

use bytemuck::Pod;
use xdpd_abi::context::{Address, Context, Packet};
use xdpd_abi::inspection::QUOTED_BYTES;
use xdpd_abi::outcomes::Outcome;

use super::{cookie, dns, rejection};
use crate::parse::fields::Flow;
use crate::parse::headers::{ETHERNET_LENGTH, Ipv4, Ipv6, MIN_FRAME, folded, proto, swapped};
use crate::sys::barriers::{hide_from_compiler, reload};
use crate::sys::buffer::Buffer;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;

/// The bytes after the IPv4 header in a minimum-size frame. A SYN-ACK with only the MSS fits.
const MIN_REPLY: usize = (MIN_FRAME - ETHERNET_LENGTH) as usize - size_of::<Ipv4>();
/// Only a DNS answer can be longer than this, so other replies leave the rest of the buffer alone.
const SHORT_REPLY_WORDS: usize = 2 + QUOTED_BYTES / 4;
const HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u16 = 0x4000;

/// Returns false if the driver has left no room for the reply.
#[inline(always)]
pub fn build(frame: &mut Frame, context: &mut Context) -> bool {
    if let Some(start) = context.inspection.reply.first_chunk_mut::<SHORT_REPLY_WORDS>() {
        *start = [0; _];
    }
    let length = match context.trace.outcome {
        outcome if outcome == Outcome::SynCookie as u32 => cookie::write_syn_ack(frame, context),
        outcome if outcome == Outcome::SynProof as u32 => cookie::write_syn_proof(context),
        outcome if outcome == Outcome::Truncated as u32 => dns::write(frame, context),
        _ => rejection::write(frame, context),
    };
    // Without a known return path, the reply goes back to the MAC address that the packet came from.
    let has_path = |context: &Context| {
        Outcome::asks_for_proof(reload(&context.trace.outcome))
            && context.inspection.syn_ack_mss != 0
    };
    length != 0
        && send(frame, context, length.into()) != 0
        && (!has_path(context) || frame.write(0, context.inspection.syn_ack_macs))
}

global_fn! {
    /// Adds the checksum and the headers to the `length` bytes of `inspection.reply`, and writes
    /// the frame. The rest of that buffer must be zeros.
    fn send as xdpd_send_reply(frame: &mut Frame, context: &mut Context, length) {
        let Context { packet, inspection, trace, .. } = context;
        let (length, reply) = (length as u16, &mut inspection.reply);
        let (src, dst) = (wire(packet.dst), wire(packet.src));
        let pseudo_header =
            |proto: u8| sum(&src) + sum(&dst) + sum(&[u16::from(proto).to_be(), length.to_be()]);
        let is_ipv4 = packet.is(Packet::IPV4);
        let (proto, covered) = match (packet.is(Packet::TCP), is_ipv4) {
            (true, _) => (proto::TCP, pseudo_header(proto::TCP)),
            _ if trace.outcome == Outcome::Truncated as u32 => {
                (proto::UDP, pseudo_header(proto::UDP))
            }
            (false, true) => (proto::ICMP, 0),
            (false, false) => (proto::ICMPV6, pseudo_header(proto::ICMPV6)),
        };
        let add = |sum, words: &[u32]| words.iter().fold(sum, |sum, word| sum + u64::from(reload(word)));
        let mut total = add(covered, &reply[..SHORT_REPLY_WORDS]);
        if usize::from(length) > 4 * SHORT_REPLY_WORDS {
            total = add(total, &reply[SHORT_REPLY_WORDS..]);
        }
        let total = checksum(total);
        match proto {
            proto::TCP => reply[4] = total.into(),
            // In UDP, a checksum of zero would mean that there is none.
            proto::UDP => reply[1] |= u32::from(if total == 0 { u16::MAX } else { total }) << 16,
            _ => reply[0] |= u32::from(total) << 16,
        }
        // A helper call costs as much as the rest of this function, so only tagged frames use one.
        let (tags, start) = (&mut inspection.header, u64::from(packet.network_offset));
        let has_tags = || reload(&packet.network_offset) != ETHERNET_LENGTH as u16;
        let Some((macs, ether_type)) = frame.read::<[u32; 3]>(0).zip(frame.read::<u16>(12)) else {
            return 0;
        };
        if has_tags() && !frame.copy_into(0, tags, start) {
            return 0;
        }
        let is_written = match is_ipv4 {
            true => write(frame, start, ipv4(packet, proto, length), reply, length),
            false => write(frame, start, ipv6(packet, proto, length), reply, length),
        };
        (is_written
            && (!has_tags() || frame.write_from(0, tags, start))
            && frame.write(0, swapped(macs))
            && frame.write(12, ether_type))
        .into()
    }
}

/// Writes the IP header and the reply after the link headers, which end at `start`.
#[inline(always)]
fn write<H: Pod>(frame: &mut Frame, start: u64, header: H, reply: &impl Pod, length: u16) -> bool {
    let size = size_of::<H>() as u64;
    // Pad to the minimum frame size, because not every driver pads what XDP sends.
    let length = u64::from(length).max(MIN_FRAME.saturating_sub(ETHERNET_LENGTH + size));
    frame.resize(start + size + length)
        && frame.write_at(start, header)
        && match bytemuck::bytes_of(reply).first_chunk::<MIN_REPLY>() {
            Some(&short) if length == MIN_REPLY as u64 => {
                frame.write_at(start + size, bytemuck::cast::<_, [u16; MIN_REPLY / 2]>(short))
            }
            _ => frame.write_from(start + size, reply, length),
        }
}

#[inline(always)]
fn ipv4(packet: &Packet, proto: u8, length: u16) -> Ipv4 {
    let header = Ipv4 {
        version_and_length: Ipv4::WITHOUT_OPTIONS,
        service: 0,
        total_length: (size_of::<Ipv4>() as u16 + length).to_be(),
        id: 0,
        fragment: DONT_FRAGMENT.to_be(),
        ttl: HOP_LIMIT,
        proto,
        checksum: 0,
        src: wire(packet.dst)[0] as u32,
        dst: wire(packet.src)[0] as u32,
    };
    Ipv4 { checksum: checksum(sum(&header)), ..header }
}

#[inline(always)]
fn ipv6(packet: &Packet, next_header: u8, length: u16) -> Ipv6 {
    Ipv6 {
        version: 0x6000_0000_u32.to_be(),
        payload_length: length.to_be(),
        next_header,
        hop_limit: HOP_LIMIT,
        src: wire(packet.dst),
        dst: wire(packet.src),
    }
}

#[inline(always)]
fn wire(address: Address) -> [u64; 2] {
    [address.high.to_be(), address.low.to_be()]
}

/// Adds up a value's 32-bit words for a checksum, without folding the carries.
#[inline(always)]
fn sum(value: &impl Pod) -> u64 {
    let (words, _) = bytemuck::bytes_of(value).as_chunks();
    words.iter().fold(0, |sum, &word| sum + u64::from(u32::from_ne_bytes(word)))
}

#[inline(always)]
fn checksum(sum: u64) -> u16 {
    !(folded(folded(folded(hide_from_compiler(sum)))) as u16)
}
