//! Two facts about each service: when it last answered, and whether it may learn new clients.
//!
//! Times are in nanoseconds of the monotonic clock.

use super::bucket::SECOND;
use super::keys::Service;
use super::memory::{Line, Memory, Region};

/// A service that has answered nobody for this long is silent, like a syslog server.
const SILENT_AFTER: u64 = 600 * SECOND;
/// One that has answered before, but not for this long, may be restarting.
const PAUSED_AFTER: u64 = SECOND / 2;

#[inline(always)]
fn answered_at(memory: &impl Memory, service: Service) -> u64 {
    Region::SERVICES.word(memory, 2 * service.0 as u32).map_or(0, |(line, at)| line.load(at))
}

#[inline(always)]
pub fn note_answer(memory: &impl Memory, service: Service, now: u64) {
    if let Some((line, at)) = Region::SERVICES.word(memory, 2 * service.0 as u32)
        && line.load(at) + PAUSED_AFTER / 4 < now
    {
        line.store(at, now);
    }
}

#[inline(always)]
pub fn is_silent(memory: &impl Memory, service: Service, now: u64) -> bool {
    let answered_at = answered_at(memory, service);
    answered_at == 0 || answered_at + SILENT_AFTER < now
}

#[inline(always)]
pub fn has_paused(memory: &impl Memory, service: Service, now: u64) -> bool {
    let answered_at = answered_at(memory, service);
    answered_at != 0 && (PAUSED_AFTER..SILENT_AFTER).contains(&now.wrapping_sub(answered_at))
}

#[inline(always)]
pub fn may_learn(memory: &impl Memory, service: Service, now: u64) -> bool {
    let word = Region::SERVICES.word(memory, 2 * service.0 as u32 + 1);
    word.is_some_and(|(line, at)| line.load(at) <= now)
}

/// Until `time`, no client becomes known by using the service, and none raises its usual rate.
pub fn stop_learning_until(memory: &impl Memory, service: Service, time: u64) {
    if let Some((line, at)) = Region::SERVICES.word(memory, 2 * service.0 as u32 + 1) {
        line.store(at, time);
    }
}
