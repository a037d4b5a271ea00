//! Decides whether a stranger has passed its challenge, and limits challenges and passes.

use bytemuck::{Pod, Zeroable};

use super::bucket::{self, SECOND};
use super::keys::{Client, Hasher, Service, Source};
use super::memory::{Header, Memory, Region};
use super::services;
use super::visits::{self, MIN_RETRY, Reply, Visit};

/// Each challenge is a packet to an address that may be forged, so their rate is limited: in all,
/// and to one /24 or /48.
pub const PER_SECOND: u64 = 50_000;
pub const PER_NETWORK_AND_SECOND: u64 = 1000;
/// A rule with `trickle` lets one packet in 2^8 go on, but no more than this many a second.
pub const TRICKLE_BITS: u32 = 8;
const TRICKLE_PER_SECOND: u64 = 500;
/// A second try comes no later than this. WireGuard, at 5 s, is among the slowest.
const MAX_RETRY: u64 = 8 * SECOND;
/// TCP waits a second before it repeats a SYN. A flood that replays a capture repeats it sooner.
const MIN_SYN_RETRY: u64 = SECOND * 3 / 4;
/// At a port that answers nobody, real senders and junk look alike. Their packets go on passing at
/// this fraction of the rate of second tries, until the sender is known or the port is spared.
const ONE_WAY_COST: u64 = 100;
/// The hash that a SYN proof's acknowledgment number carries in its low bits.
const PROOF_MASK: u32 = 0x7FFF;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cookie,
    SynProof,
    Truncated,
    SecondTry,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Cookie, Self::SynProof, Self::Truncated, Self::SecondTry];

    pub const fn word(self) -> &'static str {
        match self {
            Self::Cookie => "cookie",
            Self::SynProof => "syn_proof",
            Self::Truncated => "truncated",
            Self::SecondTry => "second_try",
        }
    }
}

/// One interface's counts. The other kinds of challenge that it has sent have outcomes of their own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counts {
    pub cookies_sent: u64,
    /// By [`Kind`].
    pub passed: [u64; Kind::ALL.len()],
    pub unused: [u64; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Refused,
    /// The client had passed before.
    Again,
    Passed(Kind),
}

#[inline(always)]
pub fn may_send(memory: &impl Memory, client: Client, now: u64) -> bool {
    let network = (Hasher::new(memory).with(client.network()).finish() >> 32) as u32;
    let network_cost = SECOND / PER_NETWORK_AND_SECOND;
    bucket::take(memory, (Region::NETWORKS, network), now, network_cost, SECOND)
        && bucket::take(memory, (Region::TOTALS, 0), now, SECOND / PER_SECOND, SECOND / 10)
}

#[inline(always)]
pub fn may_trickle(memory: &impl Memory, rule_slot: u32, now: u64) -> bool {
    let cost = SECOND / TRICKLE_PER_SECOND;
    bucket::take(memory, (Region::RULES, 2 * rule_slot), now, cost, SECOND / 10)
}

/// Second tries and later ones have separate budgets. A flood that sends everything twice uses up
/// only the first, so a real client gets in with its third try.
#[inline(always)]
fn within_budget(memory: &impl Memory, visit: Visit, kind: Kind, now: u64) -> Admission {
    let budget = if visit.retries() == 0 && kind == Kind::SecondTry { 1 } else { 2 };
    let cost = Header::PassCost.get(memory);
    match bucket::take(memory, (Region::TOTALS, budget), now, cost, SECOND / 2) {
        true if visit.admitted() == 0 => Admission::Passed(kind),
        true => Admission::Again,
        false => Admission::Refused,
    }
}

/// A pass that the service has answered was a real client's, so it does not count against a budget.
#[inline(always)]
pub(super) fn refund(memory: &impl Memory, was_second_try: bool, now: u64) {
    let budget = if was_second_try { 1 } else { 2 };
    bucket::give_back(memory, (Region::TOTALS, budget), now, Header::PassCost.get(memory));
}

/// Judges any packet but a SYN. A client that keeps sending without an answer is refused again,
/// unless its port answers nobody.
#[inline(always)]
pub fn of_packet(
    memory: &impl Memory,
    (source, service): (Source, Service),
    now: u64,
) -> Admission {
    let Some(visit) = visits::find(memory, source, service, now) else { return Admission::Refused };
    if visit.is_answered() {
        return Admission::Again;
    }
    if visit.age(now) < MIN_RETRY || visit.idle_time(now) > MAX_RETRY {
        return Admission::Refused;
    }
    if visit.admitted() >= 3 {
        let cost = Header::PassCost.get(memory).wrapping_mul(ONE_WAY_COST);
        let is_one_way = !visit.has(Reply::Refusal)
            && services::is_silent(memory, service, now)
            && bucket::take(memory, (Region::TOTALS, 3), now, cost, SECOND / 2);
        return if is_one_way { Admission::Again } else { Admission::Refused };
    }
    within_budget(memory, visit, Kind::SecondTry, now)
}

/// One attempt to connect: a hash of its addresses and ports.
#[derive(Clone, Copy)]
pub struct Attempt(Hasher);

impl Attempt {
    /// `client` is a hash of the client's whole address and its port.
    #[inline(always)]
    pub fn new(memory: &impl Memory, client: u64, service: Service) -> Self {
        Self(Hasher::new(memory).with(client).with(service.0))
    }

    /// The SYN proof's acknowledgment number. The client cannot accept it, so it sends a reset with
    /// this number, and then repeats its SYN. A strict firewall in front of the client would drop
    /// a number above the SYN's own, or one far below it.
    #[inline(always)]
    pub fn proof(self, sequence: u32) -> u32 {
        sequence.wrapping_sub(sequence.wrapping_sub((self.0.finish() >> 40) as u32) & PROOF_MASK)
    }

    /// The keys of the attempt's own visit.
    #[inline(always)]
    pub fn keys(self, proof: u32) -> (Source, Service) {
        (Source(self.0.with(proof.into()).finish() >> 24), Service(1))
    }

    #[inline(always)]
    pub fn note_reset(self, memory: &impl Memory, sequence: u32, now: u64) {
        if self.proof(sequence) != sequence {
            return;
        }
        let (source, service) = self.keys(sequence);
        if let Some(place) = visits::locate(memory, source, service, now).filter(|at| at.exists) {
            place.store_reply(Reply::Answer, now);
        }
    }
}

/// Judges a SYN, by the keys of its [`Attempt`].
#[inline(always)]
pub fn of_syn(memory: &impl Memory, (source, service): (Source, Service), now: u64) -> Admission {
    let Some(visit) = visits::find(memory, source, service, now) else { return Admission::Refused };
    let is_retry = (MIN_SYN_RETRY..MAX_RETRY).contains(&visit.idle_time(now));
    match visit.is_answered() {
        _ if visit.admitted() >= 3 => Admission::Refused,
        true => within_budget(memory, visit, Kind::SynProof, now),
        false if is_retry => within_budget(memory, visit, Kind::SecondTry, now),
        false => Admission::Refused,
    }
}
