//! Finds and adds entries in the table of flows, which all CPUs share without a lock.

use xdpd_abi::flows::{
    Endpoints, Entry, Key, Kind, Line, Phase, SECOND, SECRET_LINE, Status, WAYS, ticks,
};

use crate::sys::barriers::hide_from_compiler;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::maps::{FLOWS, Values};
use crate::sys::masks::{branchless_min, mask_if_negative, mask_if_zero};
use crate::sys::settings::on;
use crate::sys::slot::{Slot, member};

#[inline(always)]
pub fn now() -> u64 {
    ticks(coarse_nanoseconds())
}

#[inline(always)]
pub fn key(kind: Kind, endpoints: &Endpoints) -> Key {
    let secret = FLOWS.slot(SECRET_LINE).map(|line| line.wrapping(0));
    let secret = secret
        .map_or([0; 2], |entry| [member!(entry, key).load().0, member!(entry, status).load().0]);
    Key::of(kind, endpoints, secret)
}

/// An entry that has not expired.
pub struct LiveEntry {
    place: Slot<Status>,
    pub status: Status,
    /// Its position among all the entries of the table.
    pub position: u32,
}

#[inline(always)]
pub fn find(key: Key, now: u64) -> Option<LiveEntry> {
    let line = FLOWS.slot(key.line())?;
    let mut way = WAYS as u64;
    for at in 0..WAYS as u64 {
        way ^= (way ^ at) & mask_if_zero(member!(line.wrapping(at as usize), key).load().0 ^ key.0);
    }
    let place = member!(line.get(hide_from_compiler(way) as usize)?, status);
    let position = key.line() * WAYS as u32 + way as u32;
    Some(LiveEntry { place, status: place.load(), position })
        .filter(|found| found.status.expires_at() > now)
}

impl LiveEntry {
    /// Writes only on a change, or once a second, so that the cache line mostly stays shared.
    /// Returns whether it wrote.
    #[inline(always)]
    pub fn update(&self, status: Status, now: u64) -> bool {
        let is_due = (status != self.status || status.time() + SECOND < now) && may_write();
        if is_due {
            self.place.store(status.with_time(now));
        }
        is_due
    }

    #[inline(always)]
    pub fn refresh(&self, now: u64) {
        self.update(self.status, now);
    }
}

/// Whether a key's line is full, and at least one of its entries has this local port.
#[inline(always)]
pub fn is_full_with_port(key: Key, port: u16, now: u64) -> bool {
    let Some(line) = FLOWS.slot(key.line()) else { return false };
    let (is_full, has_port) = (0..WAYS).fold((!0, 0), |(is_full, has_port), way| {
        let status = status_at(line, way);
        (
            is_full & mask_if_live(status, now),
            has_port | mask_if_zero((status.port() ^ port).into()),
        )
    });
    is_full & has_port != 0
}

/// `explain`, capture filters and the sampler must not change the table.
#[inline(always)]
pub fn may_write() -> bool {
    !on!(test_run.on) && !on!(flows_read_only)
}

/// Adds an entry. It replaces the same key's entry, or else an expired, a surplus or the oldest.
#[inline(always)]
pub fn insert(key: Key, phase: Phase, port: u16, now: u64) {
    const FIRST_OF_PORT: u64 = 1 << 60;
    // An open connection may be idle for long, so for eviction it counts as 20 hours younger.
    const OPEN_BONUS: u64 = 1 << 26;
    let Some(line) = FLOWS.slot(key.line()).filter(|_| may_write()) else { return };
    let (mut victim, mut has_port) = (u64::MAX >> 1, 0);
    for way in 0..WAYS {
        let (status, stored_key) = (status_at(line, way), member!(line.wrapping(way), key).load());
        let is_other_flow = mask_if_live(status, now) & !mask_if_zero(stored_key.0 ^ key.0);
        has_port |= is_other_flow & mask_if_zero((status.port() ^ port).into());
        let time = status.time()
            + (mask_if_zero(status.0 & Status::PHASE ^ Phase::Open as u64) & OPEN_BONUS);
        let rank = time << 3 | mask_if_zero(status.0 & Status::SURPLUS) & FIRST_OF_PORT;
        // The lowest rank is evicted. The same key's entry ranks lowest, so no key appears twice.
        let eviction_priority =
            rank & is_other_flow | 4 & !mask_if_zero(stored_key.0 ^ key.0) | way as u64;
        victim = branchless_min(victim, eviction_priority);
    }
    // Only the host's half has surplus entries. They never evict a port's first entry.
    let surplus = has_port & mask_if_zero(key.0 & 1);
    if victim & FIRST_OF_PORT & surplus == 0 {
        let status = Status(Status::new(phase, port, now).0 | surplus & Status::SURPLUS);
        let entry: Slot<Entry> = line.wrapping(hide_from_compiler(victim) as usize);
        member!(entry, status).store(status);
        member!(entry, key).store(key);
    }
}

#[inline(always)]
fn status_at(line: Slot<Line>, way: usize) -> Status {
    member!(line.wrapping(way), status).load()
}

#[inline(always)]
fn mask_if_live(status: Status, now: u64) -> u64 {
    mask_if_negative(now.wrapping_sub(status.expires_at()))
}
