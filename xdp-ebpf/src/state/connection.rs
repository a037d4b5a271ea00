//! Tracks the TCP connections for which XDP finds no socket: those of containers and other hosts,
//! and those whose socket is bound to an upper device, such as a bond.

use xdpd_abi::context::Packet;
use xdpd_abi::flows::{Key, Phase, Sequences};

use super::table::{LiveEntry, find, insert, may_write};
use crate::parse::fields::tcp;
use crate::parse::headers::flag;
use crate::sys::barriers::reload;
use crate::sys::maps::{SEQUENCES, Values};

/// A real reset may follow unacknowledged data, so its sequence number may be ahead by this many
/// bytes. If a real reset is ignored, that only keeps the entry in the table for longer.
const RESET_TOLERANCE: u32 = 16 << 10;

#[inline(always)]
pub fn sequence_number(segment: &Packet) -> u32 {
    u32::from_be(reload(&segment.transport_header[1]))
}

#[inline(always)]
pub fn acknowledgment_number(segment: &Packet) -> u32 {
    u32::from_be(reload(&segment.transport_header[2]))
}

/// Updates the flow of an arriving segment. Returns false if the table has no such flow.
#[inline(always)]
pub fn note_arriving(segment: &Packet, key: Key, now: u64) -> bool {
    let Some(flow) = find(key, now) else { return false };
    let status = flow.status;
    if tcp(segment).flags & flag::RST == 0 {
        flow.update(
            if status.is(Phase::Unanswered) { status.with_phase(Phase::Open) } else { status },
            now,
        );
    } else if status.is(Phase::Open) && is_near(segment, sequences(&flow).next_arriving) {
        // If the number is not exact, the local end sends a challenge ACK, which reopens the flow.
        flow.update(status.with_phase(Phase::RESET), now);
    }
    true
}

/// Updates the flow of a leaving segment other than a SYN or a SYN-ACK.
#[inline(always)]
pub fn note_leaving(segment: &Packet, flow: &LiveEntry, now: u64) {
    let (flags, status) = (tcp(segment).flags, flow.status);
    if flags & flag::RST != 0 {
        // Check the sequence number: the host also resets stray segments that NAT has missed.
        if !status.is(Phase::Open) || is_near(segment, sequences(flow).next_leaving) {
            flow.update(status.with_phase(Phase::Expired), now);
        }
        return;
    }
    // If XDP finds the connection's socket, the entry stays `Unanswered`, and is left to expire.
    if status.is(Phase::Unanswered) {
        return;
    }
    let is_closing = flags & flag::FIN != 0 || status.is(Phase::Closing);
    flow.update(status.with_phase(if is_closing { Phase::Closing } else { Phase::Open }), now);
    set_sequences(flow, after_leaving(segment));
}

/// Adds an open connection.
#[inline(always)]
pub fn open(key: Key, local_port: u16, now: u64, sequences: impl FnOnce() -> Sequences) {
    insert(key, Phase::Open, local_port, now);
    if let Some(flow) = find(key, now) {
        set_sequences(&flow, sequences());
    }
}

#[inline(always)]
pub fn after_leaving(segment: &Packet) -> Sequences {
    Sequences { next_leaving: end_of(segment), next_arriving: acknowledgment_number(segment) }
}

#[inline(always)]
pub fn after_arriving(segment: &Packet) -> Sequences {
    Sequences { next_leaving: acknowledgment_number(segment), next_arriving: end_of(segment) }
}

/// The sequence number that follows the segment's data.
#[inline(always)]
fn end_of(segment: &Packet) -> u32 {
    let data = u32::from(segment.transport_length).wrapping_sub(tcp(segment).length() as u32);
    sequence_number(segment).wrapping_add(data)
}

#[inline(always)]
fn is_near(reset: &Packet, expected: u32) -> bool {
    sequence_number(reset).wrapping_sub(expected) <= RESET_TOLERANCE
}

/// Until a segment has left, these are zeros or an earlier flow's numbers, so resets are ignored.
#[inline(always)]
fn sequences(flow: &LiveEntry) -> Sequences {
    bytemuck::cast(SEQUENCES.slot(flow.position).map_or(0, |slot| slot.load()))
}

#[inline(always)]
fn set_sequences(flow: &LiveEntry, sequences: Sequences) {
    if may_write()
        && let Some(slot) = SEQUENCES.slot(flow.position)
    {
        slot.store(bytemuck::cast(sequences));
    }
}
