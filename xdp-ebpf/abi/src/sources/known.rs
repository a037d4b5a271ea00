//! The table of known sources. All entries of one source are in one cache line.
//!
//! A *proved* source has shown that it receives what is sent to it, and is known to every service.
//! A *seen* source has only used one service for a while, which a forger can do too. So seen
//! entries keep to some of a line's words, and never replace a proved one.

use super::branchless::{is_less, is_zero, max};
use super::keys::{Service, Source};
use super::memory::{Header, LINE_WORDS, Line, Memory, Region};
use super::{filter, services};

const SEEN_WAYS: usize = 6;
const TIME_BITS: u32 = 25;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
/// The longest time that a source can stay known. An entry's clock wraps a little after that.
pub const MAX_REMEMBER_SECONDS: u32 = 365 * 24 * 3600;

/// Converts nanoseconds to this table's seconds, which are 7% longer than real ones.
#[inline(always)]
pub const fn seconds(nanoseconds: u64) -> u64 {
    nanoseconds >> 30
}

/// From the top: the source's tag, the service or zero for a proved source, a bit for a service
/// that was silent, the source's usual rate, and the time of its latest packet. Zero is a free word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry(pub u64);

impl Entry {
    const IN_USE: u64 = 1 << TIME_BITS;
    const LEVEL_SHIFT: u32 = TIME_BITS + 1;
    const SILENT: u64 = 1 << (Self::LEVEL_SHIFT + 4);
    const SERVICE_SHIFT: u32 = Self::LEVEL_SHIFT + 5;
    const TAG_SHIFT: u32 = Self::SERVICE_SHIFT + Service::TAG_BITS;

    #[inline(always)]
    fn key_of(source: Source, service: u64) -> u64 {
        source.tag() << Service::TAG_BITS | service
    }

    #[inline(always)]
    fn key(self) -> u64 {
        self.0 >> Self::SERVICE_SHIFT
    }

    /// The [`Service::tag`] of the service that the source was seen at. `None` for a proved source.
    #[inline(always)]
    pub fn service_tag(self) -> Option<u64> {
        Some(self.key() % Service::TAGS as u64).filter(|&tag| tag != 0)
    }

    /// The source of an entry in the table's line `line`.
    pub fn source(self, line: u32) -> Source {
        Source::new(line, self.0 >> Self::TAG_SHIFT)
    }

    /// The source's usual rate at the service, as a [`Visit::level`](super::visits::Visit::level).
    #[inline(always)]
    pub fn level(self) -> u64 {
        self.0 >> Self::LEVEL_SHIFT & 15
    }

    /// In [`seconds`], plus one, since another CPU's clock may already show the next second.
    #[inline(always)]
    pub fn age(self, now: u64) -> u64 {
        (seconds(now) + 1).wrapping_sub(self.0) & TIME_MASK
    }

    #[inline(always)]
    pub fn is_live(self, now: u64, remember: u64) -> bool {
        self.0 & Self::IN_USE != 0 && self.age(now) <= remember + 1
    }

    /// The same entry with its time moved, for a clock that differs by `seconds`.
    pub fn moved_by(self, seconds: u64) -> Self {
        Self(self.0 & !TIME_MASK | self.0.wrapping_add(seconds) & TIME_MASK)
    }
}

/// A source's line, and what is needed to tell which of its entries are live.
pub struct Known<'a, M: Memory> {
    memory: &'a M,
    line: M::Line<'a>,
    source: Source,
    now: u64,
    remember: u64,
}

/// Why a source counts as proved.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    Handshake,
    /// It has answered a datagram. That is easier to forge, so it replaces no proved source.
    Answer,
}

impl<'a, M: Memory> Known<'a, M> {
    #[inline(always)]
    pub fn of(memory: &'a M, source: Source, now: u64) -> Option<Self> {
        let line = memory.line(Region::KNOWN.first_line.wrapping_add(source.line()))?;
        Some(Self { memory, line, source, now, remember: Header::Remember.get(memory) })
    }

    #[inline(always)]
    fn find(&self, service: u64) -> Option<(usize, Entry)> {
        let key = Entry::key_of(self.source, service);
        let mut entries = (0..LINE_WORDS).map(|way| (way, Entry(self.line.load(way))));
        let found = entries.find(|(_, entry)| entry.key() == key);
        found.filter(|(_, entry)| entry.is_live(self.now, self.remember))
    }

    #[inline(always)]
    pub fn proved(&self) -> Option<Entry> {
        self.find(0).map(|(_, entry)| entry)
    }

    /// A client that was learned while the service answered nobody counts only while that lasts.
    /// Otherwise junk that reached an idle service would be known once real clients arrive.
    #[inline(always)]
    pub fn seen(&self, service: Service) -> Option<Entry> {
        self.find(service.tag()).map(|(_, entry)| entry).filter(|entry| {
            entry.0 & Entry::SILENT == 0 || services::is_silent(self.memory, service, self.now)
        })
    }

    #[inline(always)]
    pub fn is_known(&self, service: Service) -> bool {
        self.proved().is_some() || self.seen(service).is_some()
    }

    /// Lists the source's live entries, each with its position in the line.
    pub fn entries(&self) -> impl Iterator<Item = (usize, Entry)> {
        let entries = (0..LINE_WORDS).map(|way| (way, Entry(self.line.load(way))));
        entries.filter(|(_, entry)| {
            entry.0 >> Entry::TAG_SHIFT == self.source.tag()
                && entry.is_live(self.now, self.remember)
        })
    }

    /// Returns false if the source was not known.
    pub fn forget(&self) -> bool {
        self.entries().map(|(way, _)| self.line.store(way, 0)).count() > 0
    }

    /// Renews a proved source's time if it is `min_age` seconds old. Returns whether it did.
    #[inline(always)]
    pub fn renew_proof(&self, min_age: u64) -> bool {
        let due = self.find(0).filter(|(_, entry)| entry.age(self.now) > min_age);
        due.map(|(way, _)| self.line.store(way, self.entry(0, 0))).is_some()
    }

    #[inline(always)]
    pub fn remember(&self) -> u64 {
        self.remember
    }

    #[inline(always)]
    pub fn prove(&self, proof: Proof) {
        self.put(0, 0, LINE_WORDS, proof == Proof::Handshake);
    }

    #[inline(always)]
    pub fn see(&self, service: Service, level: u64, is_silent: bool) {
        let details =
            (level.min(15) << Entry::LEVEL_SHIFT) | (u64::from(is_silent) * Entry::SILENT);
        self.put(service.tag(), details, SEEN_WAYS, false);
    }

    #[inline(always)]
    fn entry(&self, service: u64, details: u64) -> u64 {
        Entry::key_of(self.source, service) << Entry::SERVICE_SHIFT
            | details
            | Entry::IN_USE
            | seconds(self.now) & TIME_MASK
    }

    /// Writes over the same key's entry, or else a free word, the oldest seen entry, or, if
    /// allowed, the oldest proved one. Among free words it takes the last, so proved sources first
    /// fill the words that seen ones cannot use.
    #[inline(always)]
    fn put(&self, service: u64, details: u64, ways: usize, replaces_proved: bool) {
        const SEEN: u64 = 1 << (TIME_BITS + 1);
        const FREE: u64 = 2 * SEEN;
        const SAME: u64 = 2 * FREE;
        let (key, mut best) = (Entry::key_of(self.source, service), 0);
        for way in 0..ways {
            let old = Entry(self.line.load(way));
            let age = old.age(self.now);
            let is_lapsed =
                is_less::<M>(self.remember + 1, age) | is_zero::<M>(old.0 & Entry::IN_USE);
            let is_seen = is_zero::<M>(old.key() & ((1 << Service::TAG_BITS) - 1)) ^ 1;
            let merit = (is_zero::<M>(old.key() ^ key) * SAME)
                | (is_lapsed * FREE)
                | ((is_lapsed ^ 1) * ((is_seen * SEEN) | age));
            best = max::<M>(best, merit << 3 | way as u64);
        }
        let new = self.entry(service, details);
        if (replaces_proved || best >> 3 >= SEEN) && self.line.load(best as usize) != new {
            filter::add(self.memory, self.source);
            self.line.store(best as usize, new);
        }
    }
}
