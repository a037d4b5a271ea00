//! What arriving and leaving packets teach about their clients.

use super::bucket::SECOND;
use super::keys::{Service, Source};
use super::known::{Known, Proof};
use super::memory::{Line, Memory, Region};
use super::visits::{self, Reply, Visit};
use super::{challenge, filter, services};

/// A client is seen once it has used a service for this long. The guard notices a flood sooner.
pub const SEEN_AFTER: u64 = 2 * SECOND;
/// A visit's packets look at the table of known sources once in 2^28 ns, four times a second.
const LEARNING_PERIOD_BITS: u32 = 28;

/// Notes a packet in its client's visit. Returns the visit, and whether [`learn`] is due.
#[inline(always)]
pub fn note_arrival(
    memory: &impl Memory,
    (source, service): (Source, Service),
    now: u64,
    is_old_flow: bool,
    is_admitted: bool,
) -> Option<(Visit, bool)> {
    let place = visits::locate(memory, source, service, now)?;
    let before = place.visit.renewed(now);
    // A service that is restarting answers nobody, which must not count against its clients.
    let counts =
        is_admitted && before.admitted() < 3 && !services::has_paused(memory, service, now);
    let after = before.after(now, is_old_flow, counts);
    place.store_arrival(after);
    let period = |time: u64| time >> LEARNING_PERIOD_BITS;
    let is_due = !place.exists || period(now) != period(now.wrapping_sub(before.idle_time(now)));
    Some((after, is_due && (after.age(now) >= SEEN_AFTER || !filter::is_stranger(memory, source))))
}

/// What [`learn`] needs to know of a visit, packed so that it fits into one argument.
#[derive(Clone, Copy)]
pub struct Progress(pub u64);

impl Progress {
    const HAS_LASTED: u64 = 1 << 8;
    const IS_ANSWERED: u64 = 1 << 9;

    #[inline(always)]
    pub fn of(visit: Visit, now: u64) -> Self {
        let has_lasted = u64::from(visit.age(now) >= SEEN_AFTER) * Self::HAS_LASTED;
        Self(visit.level(now) | has_lasted | (u64::from(visit.is_answered()) * Self::IS_ANSWERED))
    }
}

/// Renews a known client's entries, or makes it a seen one. `is_open` is asked only for a
/// service that answers nobody, to tell it from a closed port.
#[inline(always)]
pub fn learn(
    memory: &impl Memory,
    (source, service): (Source, Service),
    now: u64,
    Progress(progress): Progress,
    is_open: impl FnOnce() -> bool,
) {
    let Some(known) = Known::of(memory, source, now) else { return };
    // Leave a recent time to `note_segment`, which then notes its segment as an answer.
    known.renew_proof((known.remember() / 8).clamp(1, 16));
    let (level, is_answered) = (progress & 0xFF, progress & Progress::IS_ANSWERED != 0);
    let may_learn =
        progress & Progress::HAS_LASTED != 0 && services::may_learn(memory, service, now);
    let is_silent = !is_answered && services::is_silent(memory, service, now);
    let level = match known.seen(service) {
        // A usual rate rises at once, and stays while the client is quieter.
        Some(entry) if may_learn => level.max(entry.level()),
        Some(entry) => entry.level(),
        None if may_learn && (is_answered || is_silent && is_open()) => level,
        None => return,
    };
    known.see(service, level, is_silent);
}

/// Notes a packet that leaves for a client. `service` is where it comes from.
#[inline(always)]
pub fn note_reply(
    memory: &impl Memory,
    (source, service): (Source, Service),
    now: u64,
    reply: Reply,
) {
    if reply != Reply::Refusal {
        filter::add(memory, source);
    }
    let Some(place) = visits::locate(memory, source, service, now) else { return };
    if reply == Reply::Answer && !place.exists {
        return visits::note_contact(memory, source, now);
    }
    if reply == Reply::Answer && !place.visit.is_answered() && place.visit.retries() > 0 {
        challenge::refund(memory, place.visit.retries() == 1, now);
    }
    place.store_reply(reply, now);
    if reply != Reply::Refusal {
        services::note_answer(memory, service, now);
    }
}

/// Notes a leaving segment of an open connection. Returns false if the source is not proved.
#[inline(always)]
pub fn note_segment(memory: &impl Memory, source: Source, now: u64) -> bool {
    filter::add(memory, source);
    let Some(known) = Known::of(memory, source, now) else { return true };
    let Some(entry) = known.proved() else { return false };
    if entry.age(now) > 1 {
        known.renew_proof(1);
        visits::note_contact(memory, source, now);
    }
    true
}

#[inline(always)]
pub fn prove(memory: &impl Memory, source: Source, now: u64, proof: Proof) {
    if let Some(known) = Known::of(memory, source, now) {
        known.prove(proof);
    }
}

/// A SYN or a SYN-ACK that has left, in one word: the number that acknowledges it, above that
/// whether it was a challenge's cookie, and above that part of its receiver's hash.
#[inline(always)]
fn handshake(source: Source, acknowledgment: u32, is_cookie: bool) -> u64 {
    (source.0 << 1 | u64::from(is_cookie)) << 32 | u64::from(acknowledgment)
}

#[inline(always)]
pub fn begin_handshake(memory: &impl Memory, source: Source, acknowledgment: u32, is_cookie: bool) {
    filter::add(memory, source);
    if let Some((line, at)) = Region::HANDSHAKES.word(memory, acknowledgment) {
        line.store(at, handshake(source, acknowledgment, is_cookie));
    }
}

/// A quick test for every arriving segment, which needs no hash.
#[inline(always)]
pub fn may_end_handshake(memory: &impl Memory, acknowledgment: u32) -> bool {
    let word = Region::HANDSHAKES.word(memory, acknowledgment);
    // A flood's segments often acknowledge zero, which an unused word must not match.
    word.is_some_and(|(line, at)| line.load(at) as u32 == acknowledgment && line.load(at) != 0)
}

/// Checks that a segment acknowledges what was sent to its source. Returns whether that was a
/// challenge's cookie, or `None` if the segment proves nothing.
#[inline(always)]
pub fn end_handshake(memory: &impl Memory, source: Source, acknowledgment: u32) -> Option<bool> {
    let (line, at) = Region::HANDSHAKES.word(memory, acknowledgment)?;
    let difference = line.load(at) ^ handshake(source, acknowledgment, false);
    (difference & !(1 << 32) == 0).then(|| {
        // Not zero, which a flood's segments often have as their acknowledgment number.
        line.store(at, (!acknowledgment).into());
        difference != 0
    })
}

/// Notes that a client has connected to a TCP service. It is seen there if the service may learn,
/// so that it comes before later clients under overload.
#[inline(always)]
pub fn note_connection(memory: &impl Memory, (source, service): (Source, Service), now: u64) {
    services::leave_backlog(memory, service, now);
    let Some(place) = visits::locate(memory, source, service, now) else { return };
    if place.exists && place.visit.has(Reply::SynAck) {
        place.store_reply(Reply::Answer, now);
        challenge::refund(memory, false, now);
        if services::may_learn(memory, service, now)
            && let Some(known) = Known::of(memory, source, now)
        {
            known.see(service, 0, false);
        }
    }
}
