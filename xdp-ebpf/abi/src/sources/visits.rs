//! The table of visits: what each client has lately sent to a service, and what came of it.
//!
//! A flood writes here, so nothing in this table lasts. All visits of one source are in one cache
//! line. A visit is two words: arriving packets write one, and leaving packets the other.

use super::branchless::{is_zero, max};
use super::keys::{Service, Source};
use super::memory::{Line, Memory, Region};

const WAYS: usize = 4;
const TIME_BITS: u32 = 18;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
/// A visit's clock ticks every 2^24 ns, which is 17 ms.
const TICK_BITS: u32 = 24;
/// A visit ends after this many nanoseconds without a packet from the client.
pub const LIFETIME: u64 = 64 << 30;
/// Packets that follow the first one sooner than this are part of the same try.
pub const MIN_RETRY: u64 = 2 << TICK_BITS;
const MAX_COUNT: u64 = 4095;

/// What this host has sent to a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A packet from the service itself. For TCP, the handshake has completed.
    Answer = 1,
    /// A packet from another port or address, as tunnels and some older protocols answer.
    Other = 2,
    /// A reset or an ICMP error.
    Refusal = 4,
    SynAck = 8,
}

/// A field of a word: its lowest bit, and its width.
#[derive(Clone, Copy)]
struct Bits(u32, u32);

impl Bits {
    #[inline(always)]
    const fn get(self, word: u64) -> u64 {
        word >> self.0 & ((1 << self.1) - 1)
    }

    #[inline(always)]
    const fn set(self, word: u64, value: u64) -> u64 {
        let mask = ((1 << self.1) - 1) << self.0;
        word & !mask | value << self.0 & mask
    }
}

// The word that arriving packets write.
const FIRST_AT: Bits = Bits(0, TIME_BITS);
const LAST_AT: Bits = Bits(18, TIME_BITS);
const RETRIES: Bits = Bits(36, 2);
const ADMITTED: Bits = Bits(38, 2);
/// Packets of `[new, old]` flows. Both counts are halved every second.
const COUNTS: [Bits; 2] = [Bits(40, 12), Bits(52, 12)];
// The word that leaving packets write.
const REPLIED_AT: Bits = Bits(0, TIME_BITS);
const REPLIES: Bits = Bits(18, 4);
const TRUNCATED: Bits = Bits(22, 1);
const SERVICE: Bits = Bits(31, Service::TAG_BITS);
const TAG: Bits = Bits(43, Source::TAG_BITS);

#[inline(always)]
fn tick(now: u64) -> u64 {
    now >> TICK_BITS & TIME_MASK
}

/// The nanoseconds since a tick. The tick may be one ahead, by another CPU's clock.
#[inline(always)]
fn since(then: u64, now: u64) -> u64 {
    ((tick(now) + 1).wrapping_sub(then) & TIME_MASK).saturating_sub(1) << TICK_BITS
}

#[derive(Clone, Copy, Debug)]
pub struct Visit {
    arrived: u64,
    left: u64,
}

impl Visit {
    /// The nanoseconds since the client's first packet.
    #[inline(always)]
    pub fn age(self, now: u64) -> u64 {
        since(FIRST_AT.get(self.arrived), now)
    }

    /// The nanoseconds since the client's latest packet.
    #[inline(always)]
    pub fn idle_time(self, now: u64) -> u64 {
        since(LAST_AT.get(self.arrived), now)
    }

    /// The nanoseconds since the latest [`Reply::Answer`] or [`Reply::Other`], if there was one.
    pub fn time_since_answer(self, now: u64) -> Option<u64> {
        self.is_answered().then(|| since(REPLIED_AT.get(self.left), now))
    }

    #[inline(always)]
    pub fn has(self, reply: Reply) -> bool {
        REPLIES.get(self.left) & reply as u64 != 0
    }

    #[inline(always)]
    pub fn is_answered(self) -> bool {
        REPLIES.get(self.left) & (Reply::Answer as u64 | Reply::Other as u64) != 0
    }

    #[inline(always)]
    pub fn was_truncated(self) -> bool {
        TRUNCATED.get(self.left) != 0
    }

    /// The packets after the first try, up to three.
    #[inline(always)]
    pub fn retries(self) -> u64 {
        RETRIES.get(self.arrived)
    }

    /// The packets that have reached the service, up to three.
    #[inline(always)]
    pub fn admitted(self) -> u64 {
        ADMITTED.get(self.arrived)
    }

    /// Between one and two seconds' worth of the client's packets, in old flows or in new ones.
    #[inline(always)]
    pub fn count(self, is_old_flow: bool, now: u64) -> u64 {
        let halvings = (tick(now) >> 6).wrapping_sub(LAST_AT.get(self.arrived) >> 6) & 0xFFF;
        let count = if is_old_flow { COUNTS[1] } else { COUNTS[0] }.get(self.arrived);
        // The difference is -1 if another CPU's clock was ahead.
        if halvings == 0xFFF { count } else { count >> halvings.min(12) }
    }

    /// The number of bits in the sum of both counts.
    #[inline(always)]
    pub fn level(self, now: u64) -> u64 {
        bit_length(self.count(false, now) + self.count(true, now))
    }

    /// The visit after one more packet.
    #[inline(always)]
    pub fn after(self, now: u64, is_old_flow: bool, is_admitted: bool) -> Self {
        let more = |count: u64, is_more: bool, max: u64| (count + u64::from(is_more)).min(max);
        let mut word = LAST_AT.set(self.arrived, tick(now));
        word = COUNTS[0].set(word, more(self.count(false, now), !is_old_flow, MAX_COUNT));
        word = COUNTS[1].set(word, more(self.count(true, now), is_old_flow, MAX_COUNT));
        word = RETRIES.set(word, more(self.retries(), self.age(now) >= MIN_RETRY, 3));
        word = ADMITTED.set(word, more(self.admitted(), is_admitted, 3));
        Self { arrived: word, ..self }
    }

    /// Restarts the age of a visit that has lasted a lifetime, so that its clock cannot wrap. A
    /// client that was never answered gets one more packet through.
    #[inline(always)]
    pub fn renewed(self, now: u64) -> Self {
        if self.age(now) < LIFETIME {
            return self;
        }
        let word = FIRST_AT.set(self.arrived, tick(now.wrapping_sub(LIFETIME / 4)));
        Self { arrived: ADMITTED.set(word, self.admitted().min(2)), ..self }
    }
}

/// The number of bits that a number below 2^16 needs. BPF has no instruction for this.
#[inline(always)]
pub fn bit_length(number: u64) -> u64 {
    // Set every bit below the highest one, and then count the bits.
    let filled = [1, 2, 4, 8].into_iter().fold(number, |bits, shift| bits | bits >> shift);
    filled.count_ones().into()
}

/// Where a visit is, or would be put.
pub struct Place<L> {
    line: L,
    way: usize,
    pub visit: Visit,
    /// False if the place is free, or has another visit. `visit` then begins now.
    pub exists: bool,
}

#[inline(always)]
fn line_of<M: Memory>(memory: &M, source: Source) -> Option<M::Line<'_>> {
    let number = source.spread() >> (64 - Region::VISITS.lines.ilog2());
    memory.line(Region::VISITS.first_line + number as u32)
}

/// Finds a client's visit to a service, or else the visit to evict: the one that has been idle for
/// longest. Clients that have tried again count as younger, so that a forged flood evicts itself.
#[inline(always)]
pub fn locate<M: Memory>(
    memory: &M,
    source: Source,
    service: Service,
    now: u64,
) -> Option<Place<M::Line<'_>>> {
    const RETRY_BONUS: u64 = 512;
    const SAME: u64 = 1 << 24;
    let line = line_of(memory, source)?;
    let key = TAG.set(SERVICE.set(0, service.0), source.tag());
    let mut best = 0;
    for way in 0..WAYS {
        let (arrived, left) = (line.load(2 * way), line.load(2 * way + 1));
        let idle = (tick(now) + 1).wrapping_sub(LAST_AT.get(arrived)) & TIME_MASK;
        let merit = (is_zero::<M>((left ^ key) >> SERVICE.0) * SAME)
            | (is_zero::<M>(left) * (SAME / 2))
            | (idle + is_zero::<M>(RETRIES.get(arrived)) * RETRY_BONUS);
        best = max::<M>(best, merit << 2 | way as u64);
    }
    let way = best as usize % WAYS;
    let old = Visit { arrived: line.load(2 * way), left: line.load(2 * way + 1) };
    let exists = best >> 2 >= SAME && old.idle_time(now) < LIFETIME;
    let new = Visit { arrived: LAST_AT.set(tick(now), tick(now)), left: key };
    Some(Place { line, way, visit: if exists { old } else { new }, exists })
}

#[inline(always)]
pub fn find(memory: &impl Memory, source: Source, service: Service, now: u64) -> Option<Visit> {
    locate(memory, source, service, now).filter(|place| place.exists).map(|place| place.visit)
}

impl<L: Line> Place<L> {
    /// Stores what [`Visit::after`] has returned.
    #[inline(always)]
    pub fn store_arrival(&self, visit: Visit) {
        self.line.store(2 * self.way, visit.arrived);
        if !self.exists {
            self.line.store(2 * self.way + 1, visit.left);
        }
    }

    #[inline(always)]
    pub fn store_reply(&self, reply: Reply, now: u64) {
        self.store_left(with_reply(self.visit.left, reply, now));
    }

    #[inline(always)]
    pub fn store_truncated(&self, was_truncated: bool) {
        self.store_left(TRUNCATED.set(self.visit.left, was_truncated.into()));
    }

    #[inline(always)]
    fn store_left(&self, left: u64) {
        if !self.exists {
            self.line.store(2 * self.way, self.visit.arrived);
        }
        if !self.exists || left != self.visit.left {
            self.line.store(2 * self.way + 1, left);
        }
    }
}

#[inline(always)]
fn with_reply(left: u64, reply: Reply, now: u64) -> u64 {
    let left = left | REPLIES.set(0, reply as u64);
    if matches!(reply, Reply::Answer | Reply::Other) {
        REPLIED_AT.set(left, tick(now))
    } else {
        left
    }
}

/// Notes a [`Reply::Other`] in all of a client's visits.
#[inline(always)]
pub fn note_contact(memory: &impl Memory, source: Source, now: u64) {
    let Some(line) = line_of(memory, source) else { return };
    for way in 0..WAYS {
        let left = line.load(2 * way + 1);
        if TAG.get(left) == source.tag() && with_reply(left, Reply::Other, now) != left {
            line.store(2 * way + 1, with_reply(left, Reply::Other, now));
        }
    }
}

/// Whether a client uses so many services that its visits evict each other, and some service has
/// answered it. A resolver or a proxy does that behind a router.
pub fn is_crowded_and_answered(memory: &impl Memory, source: Source, now: u64) -> bool {
    let Some(line) = line_of(memory, source) else { return false };
    let visits =
        (0..WAYS).map(|way| Visit { arrived: line.load(2 * way), left: line.load(2 * way + 1) });
    let mut own = visits
        .filter(|visit| TAG.get(visit.left) == source.tag() && visit.idle_time(now) < LIFETIME);
    own.clone().count() >= WAYS - 1 && own.any(Visit::is_answered)
}

/// Ends all of a client's visits.
pub fn forget(memory: &impl Memory, source: Source) {
    let Some(line) = line_of(memory, source) else { return };
    let own = (0..WAYS).filter(|way| TAG.get(line.load(2 * way + 1)) == source.tag());
    own.for_each(|way| line.store(2 * way + 1, 0));
}
