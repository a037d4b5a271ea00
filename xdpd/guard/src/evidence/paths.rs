//! Finds out whether the answers of a server behind this host pass through xdpd.
//!
//! With asymmetric routes or a direct-routing balancer they do not. Real requests then look
//! unanswered, and real connections look like stray segments, so neither may count as evidence.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use xdpd_lists::{Family, Prefix};

use super::verdict::Judged;
use crate::SECOND;
use crate::packets::sample::{ACK, RST, SYN};

/// How long a sign counts.
const MEMORY: u64 = 600 * SECOND;
const MAX_PLACES: usize = 1 << 17;
const SEGMENT_SLOTS: usize = 1 << 13;
/// Two segments belong to one transfer if their numbers are no further apart than this.
const MAX_PROGRESS: u32 = 1 << 22;
const ERRATIC_JUMP: u32 = 1 << 28;
/// An answer that xdpd sees makes a connection `established` well within this time.
const ANSWER_TIME: u64 = SECOND * 15 / 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerPath {
    Seen,
    Unseen,
    /// The address has given no sign, and some of its neighbours' answers are unseen.
    Doubtful,
    /// There has been no sign, for the address or its neighbours.
    Unknown,
}

/// When an address, or one in a subnet, last showed each kind of path.
#[derive(Clone, Copy, Default)]
struct Signs {
    seen_at: Option<u64>,
    unseen_at: Option<u64>,
}

/// The first sampled segment of a connection that xdpd has no state for.
#[derive(Clone, Copy)]
struct Segment {
    /// A hash of the addresses and ports.
    connection: u64,
    numbers: [u32; 2],
    is_syn: bool,
    time: u64,
    /// Whether this connection has had a segment that did not follow from the one before.
    is_erratic: bool,
}

#[derive(Default)]
pub struct AnswerPaths {
    signs: HashMap<Prefix, Signs>,
    /// By hash. It is allocated for the first such segment.
    segments: Vec<Option<Segment>>,
}

/// The subnet of an address, and the block around that. Floods are sought in the same two sizes.
pub fn subnet_and_block(address: Prefix) -> [Prefix; 2] {
    let lengths = if address.family() == Family::V4 { [24, 16] } else { [64, 48] };
    lengths.map(|length| address.widened(length))
}

impl AnswerPaths {
    /// An address without signs of its own counts as seen if all its neighbours' answers are.
    pub fn of(&self, address: Prefix) -> AnswerPath {
        let [subnet, block] = subnet_and_block(address);
        let nearest = [address, subnet, block]
            .into_iter()
            .find_map(|place| Some((place, self.signs.get(&place)?)));
        match nearest {
            Some((_, Signs { unseen_at: None, .. })) => AnswerPath::Seen,
            Some((place, _)) if place == address => AnswerPath::Unseen,
            Some(_) => AnswerPath::Doubtful,
            None => AnswerPath::Unknown,
        }
    }

    /// The addresses in a prefix whose answers are unseen.
    pub fn unseen_in(&self, prefix: Prefix) -> Vec<Prefix> {
        let is_unseen =
            |place: &Prefix| self.signs.get(place).is_some_and(|signs| signs.unseen_at.is_some());
        if prefix.is_one_address() {
            return Vec::from_iter(Some(prefix).filter(is_unseen));
        }
        if !is_unseen(&subnet_and_block(prefix)[1]) {
            return Vec::new();
        }
        let inside =
            self.signs.keys().filter(|place| place.is_one_address() && prefix.contains(**place));
        inside.copied().filter(is_unseen).collect()
    }

    pub fn note_answer(&mut self, address: Prefix, now: u64) {
        self.note(address, |signs| signs.seen_at = Some(now));
    }

    fn note(&mut self, address: Prefix, change: impl Fn(&mut Signs)) {
        for place in subnet_and_block(address).into_iter().chain([address]) {
            if self.signs.len() < MAX_PLACES || self.signs.contains_key(&place) {
                change(self.signs.entry(place).or_default());
            }
        }
    }

    /// Notes a packet of no exchange. Returns true if it belongs to a TCP connection that makes
    /// progress although nothing was seen to come back. A flood's numbers are random or constant.
    pub fn note_packet(&mut self, address: Prefix, judged: &Judged, now: u64) -> bool {
        let (sample, packet) = (&judged.sample, &judged.sample.packet);
        if judged.has_reply() {
            self.note_answer(address, now);
            return false;
        }
        let is_syn = sample.has_flags(SYN | ACK | RST, SYN);
        if !is_syn && !sample.has_flags(ACK | RST, ACK) {
            return false;
        }
        self.segments.resize(SEGMENT_SLOTS, None);
        let connection =
            FixedState::default().hash_one((sample.src(), address, packet.sport, packet.dport));
        let new = Segment {
            connection,
            numbers: sample.tcp_numbers(),
            is_syn,
            time: now,
            is_erratic: false,
        };
        let slot = &mut self.segments[connection as usize % SEGMENT_SLOTS];
        let Some(first) = slot.filter(|first| first.connection == connection && !is_syn) else {
            *slot = Some(new);
            return false;
        };
        let [sent, acknowledged] = [0, 1].map(|at| new.numbers[at].wrapping_sub(first.numbers[at]));
        let has_progressed = match first.is_syn {
            true => (1..MAX_PROGRESS).contains(&sent),
            false if now - first.time < ANSWER_TIME => return false,
            // A fast transfer moves far in one direction, and hardly at all in the other.
            false => {
                (1..ERRATIC_JUMP).contains(&sent.max(acknowledged))
                    && sent.min(acknowledged) < MAX_PROGRESS
            }
        };
        // A flood with random numbers on one pair of ports would otherwise pass by chance.
        let is_erratic = first.is_erratic || sent.min(sent.wrapping_neg()) >= ERRATIC_JUMP;
        *slot = Some(Segment { is_erratic, ..new });
        let is_unseen = has_progressed && !is_erratic && new.numbers[1] != 0;
        if is_unseen {
            self.note(address, |signs| signs.unseen_at = Some(now));
        }
        is_unseen
    }

    pub fn forget_old_signs(&mut self, now: u64) {
        self.signs.retain(|_, Signs { seen_at, unseen_at }| {
            for time in [&mut *seen_at, &mut *unseen_at] {
                time.take_if(|time| now - *time > MEMORY);
            }
            seen_at.is_some() || unseen_at.is_some()
        });
    }
}
