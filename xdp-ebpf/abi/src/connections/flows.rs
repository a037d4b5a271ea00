//! The flows that no socket of this host can tell of. They stay pinned through restarts and upgrades.
//!
//! The table has a fixed size. What the host has sent is in one half, and what others have sent in the
//! other, so that nothing which arrives can displace a flow.

use bytemuck::{Pod, Zeroable};

use crate::packet::Address;

/// The version in the name of the flows' folder. Each map in it also has a version of its own.
pub const LAYOUT: u32 = 1;

pub const HALF_LINES: u32 = 1 << 16;
/// After both halves, a line that starts with a [`Secret`].
pub const SECRET_LINE: u32 = 2 * HALF_LINES;
pub const WAYS: usize = 4;

/// One cache line.
pub type Line = [Entry; WAYS];
pub type Secret = [u64; 2];

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Entry {
    pub key: Key,
    pub facts: Facts,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// The host or a container behind it has begun it.
    Flow,
    /// A local port that has lately answered a request.
    Service,
    /// Someone else has begun it, and the policy has admitted that.
    Request,
    /// A datagram whose first fragment was admitted.
    Datagram,
    /// A connection with a valid cookie, whose socket may not be there yet.
    Handshake,
    /// A SYN-ACK that has left for a listener which XDP cannot find, such as a container's. See
    /// [`Key::of_syn_ack`].
    SynAck,
}

/// A flow as this host sees it. Both ports of a ping are its identifier.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: Address,
    pub remote: Address,
    pub local_port: u16,
    pub remote_port: u16,
    pub proto: u8,
    pub is_ipv6: bool,
}

impl Ends {
    /// Those of a [`Kind::Service`].
    #[inline(always)]
    pub fn with_any_client(self) -> Self {
        Self { remote: Address::default(), remote_port: 0, ..self }
    }
}

/// A keyed hash of a [`Kind`] and some [`Ends`], whose lowest bit says which half it belongs in.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Key(pub u64);

impl Key {
    #[inline(always)]
    pub fn of(kind: Kind, ends: &Ends, [start, factor]: Secret) -> Self {
        // One round would carry a change of the top bit through, for the next word to cancel.
        let round = |hash: u64| (hash ^ hash >> 32).wrapping_mul(factor | 1);
        let Ends { local, remote, local_port, remote_port, proto, is_ipv6 } = *ends;
        let ports = u64::from(local_port) << 16 | u64::from(remote_port);
        let rest = ports << 32 | u64::from(proto) << 8 | u64::from(is_ipv6);
        let mut hash = start;
        for word in [local.high, local.low, remote.high, remote.low, rest] {
            hash = round(round(hash ^ word));
        }
        Self(hash).as_kind(kind)
    }

    /// For the same ends.
    #[inline(always)]
    pub const fn as_kind(self, kind: Kind) -> Self {
        let is_foreign = !matches!(kind, Kind::Flow | Kind::Service);
        Self(self.0 & !0xF | (kind as u64) << 1 | is_foreign as u64)
    }

    /// For the same ends, and the number that acknowledges their SYN-ACK. Only a client that has
    /// received the SYN-ACK knows that number.
    #[inline(always)]
    pub const fn of_syn_ack(self, acknowledgment: u32) -> Self {
        Self(self.0 ^ (acknowledgment as u64) << 16).as_kind(Kind::SynAck)
    }

    #[inline(always)]
    pub const fn line(self) -> u32 {
        (self.0 as u32 & 1) * HALF_LINES + (self.0 >> (64 - HALF_LINES.ilog2())) as u32
    }
}

/// The monotonic clock in units of about a millisecond.
#[inline(always)]
pub const fn ticks(nanoseconds: u64) -> u64 {
    nanoseconds >> 20
}

pub const SECOND: u64 = ticks(1_000_000_000);

/// How long an entry lasts after its latest packet.
#[derive(Clone, Copy)]
pub enum Life {
    /// It was never used, or the host has reset its connection.
    Over,
    /// A datagram in fragments, or a handshake.
    Brief,
    /// Nothing has come back yet.
    Unanswered,
    /// Not TCP, except as [`Life::RESET`].
    Answered,
    Open,
    Closing,
}

impl Life {
    /// A TCP connection for which a plausible reset has arrived. It is open again if its near end goes on.
    pub const RESET: Self = Self::Answered;
}

/// The table of [`Sequences`] has a place for each entry in the host's half.
pub const SEQUENCE_SLOTS: u32 = HALF_LINES * WAYS as u32;

/// How far a TCP connection in the table has got, which tells a real reset from a stray or forged one.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sequences {
    /// The sequence number of the next segment that leaves, and of the next one that arrives.
    pub next_leaving: u32,
    pub next_arriving: u32,
}

/// One word, so that it changes at once: the time of the latest packet, the local port, a flag, and
/// the [`Life`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Facts(pub u64);

impl Facts {
    /// Its line had a flow of the same local port already, so it may displace only others like itself.
    /// One port thus takes no more than its share, however many it answers.
    pub const SURPLUS: u64 = 8;
    pub const LIFE: u64 = 7;
    const TIME_SHIFT: u32 = 20;

    #[inline(always)]
    pub const fn new(life: Life, port: u16, now: u64) -> Self {
        Self(now << Self::TIME_SHIFT | (port as u64) << 4 | life as u64)
    }

    #[inline(always)]
    pub const fn time(self) -> u64 {
        self.0 >> Self::TIME_SHIFT
    }

    #[inline(always)]
    pub const fn port(self) -> u16 {
        (self.0 >> 4) as u16
    }

    #[inline(always)]
    pub const fn is(self, life: Life) -> bool {
        self.0 & Self::LIFE == life as u64
    }

    #[inline(always)]
    pub const fn with_life(self, life: Life) -> Self {
        Self(self.0 & !Self::LIFE | life as u64)
    }

    #[inline(always)]
    pub const fn with_time(self, now: u64) -> Self {
        Self(self.0 & ((1 << Self::TIME_SHIFT) - 1) | now << Self::TIME_SHIFT)
    }

    /// When it lapses. A table in one word spares the verifier a branch for each kind of life.
    #[inline(always)]
    pub const fn end(self) -> u64 {
        // As powers of two: none, 2 s, 69 s, 137 s, 6.5 days, 137 s.
        const EXPONENTS: u64 = u64::from_le_bytes([0, 11, 16, 17, 29, 17, 0, 0]);
        self.time() + (1 << (EXPONENTS >> ((self.0 & Self::LIFE) * 8) & 31)) - 1
    }
}
