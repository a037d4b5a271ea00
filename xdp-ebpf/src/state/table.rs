//! Finds and adds entries in the table of flows, which all CPUs share without a lock.

use xdpd_abi::flows::{
    Ends, Entry, Facts, Key, Kind, Life, Line, SECOND, SECRET_LINE, WAYS, ticks,
};

use crate::sys::barriers::hide_from_compiler;
use crate::sys::kernel::coarse_nanoseconds;
use crate::sys::maps::{FLOWS, Values};
use crate::sys::masks::{all_if_negative, all_if_zero, lesser};
use crate::sys::settings::on;
use crate::sys::slot::{Slot, member};

#[inline(always)]
pub fn now() -> u64 {
    ticks(coarse_nanoseconds())
}

#[inline(always)]
pub fn key(kind: Kind, ends: &Ends) -> Key {
    let secret = FLOWS.slot(SECRET_LINE).map(|line| line.wrapping(0));
    let secret =
        secret.map_or([0; 2], |it| [member!(it, key).load().0, member!(it, facts).load().0]);
    Key::of(kind, ends, secret)
}

/// An entry that has not expired.
pub struct Found {
    place: Slot<Facts>,
    pub facts: Facts,
    /// Its position among all the entries of the table.
    pub position: u32,
}

#[inline(always)]
pub fn find(key: Key, now: u64) -> Option<Found> {
    let line = FLOWS.slot(key.line())?;
    let mut way = WAYS as u64;
    for at in 0..WAYS as u64 {
        way ^= (way ^ at) & all_if_zero(member!(line.wrapping(at as usize), key).load().0 ^ key.0);
    }
    let place = member!(line.get(hide_from_compiler(way) as usize)?, facts);
    let position = key.line() * WAYS as u32 + way as u32;
    Some(Found { place, facts: place.load(), position }).filter(|found| found.facts.end() > now)
}

impl Found {
    /// Writes only on a change, or once a second, so that the cache line mostly stays shared.
    #[inline(always)]
    pub fn update(&self, facts: Facts, now: u64) {
        if (facts != self.facts || facts.time() + SECOND < now) && may_write() {
            self.place.store(facts.with_time(now));
        }
    }

    #[inline(always)]
    pub fn refresh(&self, now: u64) {
        self.update(self.facts, now);
    }
}

/// Whether a key's line is full, and at least one of its entries has this local port.
#[inline(always)]
pub fn is_crowded(key: Key, port: u16, now: u64) -> bool {
    let Some(line) = FLOWS.slot(key.line()) else { return false };
    let (is_full, has_port) = (0..WAYS).fold((!0, 0), |(is_full, has_port), way| {
        let facts = facts_at(line, way);
        (is_full & all_if_live(facts, now), has_port | all_if_zero((facts.port() ^ port).into()))
    });
    is_full & has_port != 0
}

/// `explain`, capture filters and the sampler must not change the table.
#[inline(always)]
pub fn may_write() -> bool {
    !on!(test_run.on) && !on!(only_looks)
}

/// Adds an entry. It replaces the key's own, or else an expired, a surplus or the oldest one.
#[inline(always)]
pub fn insert(key: Key, life: Life, port: u16, now: u64) {
    const FIRST_OF_PORT: u64 = 1 << 60;
    // An open connection may be idle for long, so for eviction it counts as 20 hours younger.
    const HEAD_START: u64 = 1 << 26;
    let Some(line) = FLOWS.slot(key.line()).filter(|_| may_write()) else { return };
    let (mut least, mut has_port) = (u64::MAX >> 1, 0);
    for way in 0..WAYS {
        let (facts, holder) = (facts_at(line, way), member!(line.wrapping(way), key).load());
        let is_rival = all_if_live(facts, now) & !all_if_zero(holder.0 ^ key.0);
        has_port |= is_rival & all_if_zero((facts.port() ^ port).into());
        let time =
            facts.time() + (all_if_zero(facts.0 & Facts::LIFE ^ Life::Open as u64) & HEAD_START);
        let worth = time << 3 | all_if_zero(facts.0 & Facts::SURPLUS) & FIRST_OF_PORT;
        // The lowest is evicted. The key's own entry ranks lowest, so that no key is there twice.
        let stake = worth & is_rival | 4 & !all_if_zero(holder.0 ^ key.0) | way as u64;
        least = lesser(least, stake);
    }
    // Ports get a fair share only in the host's half. A surplus entry evicts no port's first one.
    let surplus = has_port & all_if_zero(key.0 & 1);
    if least & FIRST_OF_PORT & surplus == 0 {
        let facts = Facts(Facts::new(life, port, now).0 | surplus & Facts::SURPLUS);
        let entry: Slot<Entry> = line.wrapping(hide_from_compiler(least) as usize);
        member!(entry, facts).store(facts);
        member!(entry, key).store(key);
    }
}

#[inline(always)]
fn facts_at(line: Slot<Line>, way: usize) -> Facts {
    member!(line.wrapping(way), facts).load()
}

#[inline(always)]
fn all_if_live(facts: Facts, now: u64) -> u64 {
    all_if_negative(now.wrapping_sub(facts.end()))
}
