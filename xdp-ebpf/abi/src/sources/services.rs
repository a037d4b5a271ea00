//! A few facts about each service, such as when it last answered.
//!
//! Times are in nanoseconds of the monotonic clock.

use super::bucket::{self, SECOND};
use super::keys::Service;
use super::memory::{Line, Memory, Region};

/// A service that has answered nobody for this long is silent, like a syslog server.
const SILENT_AFTER: u64 = 600 * SECOND;
/// One that has answered before, but not for this long, may be restarting.
const PAUSED_AFTER: u64 = SECOND / 2;
/// xdpd cannot see the SYN queue of a server on another host, so it keeps count itself. The queue
/// is full with this many unfinished handshakes, and this many of them time out in a second.
pub const BACKLOG: u64 = 256;
const TIMEOUTS_PER_SECOND: u64 = 50;

/// The words of a service.
#[derive(Clone, Copy)]
enum Fact {
    AnsweredAt,
    LearnsFrom,
    /// When a listener that is not this host's last showed: by its SYN-ACK, or to the guard.
    ForeignListenerAt,
    /// A token bucket for the unfinished handshakes.
    Backlog,
}

impl Fact {
    #[inline(always)]
    fn index(self, service: Service) -> u32 {
        service.number().wrapping_mul(4) | self as u32
    }

    #[inline(always)]
    fn get(self, memory: &impl Memory, service: Service) -> u64 {
        Region::SERVICES.word(memory, self.index(service)).map_or(0, |(line, at)| line.load(at))
    }

    /// Stores the time, but not for each packet, so that the cache line mostly stays shared.
    #[inline(always)]
    fn note(self, memory: &impl Memory, service: Service, now: u64) {
        if let Some((line, at)) = Region::SERVICES.word(memory, self.index(service))
            && line.load(at) + PAUSED_AFTER / 4 < now
        {
            line.store(at, now);
        }
    }

    #[inline(always)]
    fn is_recent(self, memory: &impl Memory, service: Service, now: u64) -> bool {
        let time = self.get(memory, service);
        time != 0 && time + SILENT_AFTER >= now
    }
}

#[inline(always)]
pub fn note_answer(memory: &impl Memory, service: Service, now: u64) {
    Fact::AnsweredAt.note(memory, service, now);
}

#[inline(always)]
pub fn is_silent(memory: &impl Memory, service: Service, now: u64) -> bool {
    !Fact::AnsweredAt.is_recent(memory, service, now)
}

#[inline(always)]
pub fn has_paused(memory: &impl Memory, service: Service, now: u64) -> bool {
    let answered_at = Fact::AnsweredAt.get(memory, service);
    answered_at != 0 && (PAUSED_AFTER..SILENT_AFTER).contains(&now.wrapping_sub(answered_at))
}

pub fn has_answered_since(memory: &impl Memory, service: Service, time: u64) -> bool {
    Fact::AnsweredAt.get(memory, service) > time
}

#[inline(always)]
pub fn may_learn(memory: &impl Memory, service: Service, now: u64) -> bool {
    Fact::LearnsFrom.get(memory, service) <= now
}

/// Until `time`, no client becomes known by using the service, and none raises its usual rate.
pub fn stop_learning_until(memory: &impl Memory, service: Service, time: u64) {
    if let Some((line, at)) = Region::SERVICES.word(memory, Fact::LearnsFrom.index(service)) {
        line.store(at, time);
    }
}

#[inline(always)]
pub fn note_foreign_listener(memory: &impl Memory, service: Service, now: u64) {
    Fact::ForeignListenerAt.note(memory, service, now);
}

#[inline(always)]
pub fn has_foreign_listener(memory: &impl Memory, service: Service, now: u64) -> bool {
    Fact::ForeignListenerAt.is_recent(memory, service, now)
}

/// Counts a SYN as an unfinished handshake. Returns false if the service has too many of those.
#[inline(always)]
pub fn join_backlog(memory: &impl Memory, service: Service, now: u64) -> bool {
    let (word, cost) =
        ((Region::SERVICES, Fact::Backlog.index(service)), SECOND / TIMEOUTS_PER_SECOND);
    bucket::take(memory, word, now, cost, BACKLOG * cost)
}

/// Notes that a handshake has completed.
#[inline(always)]
pub fn leave_backlog(memory: &impl Memory, service: Service, now: u64) {
    let word = (Region::SERVICES, Fact::Backlog.index(service));
    bucket::give_back(memory, word, now, SECOND / TIMEOUTS_PER_SECOND);
}
