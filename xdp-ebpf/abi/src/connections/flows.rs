//! The flow table, for flows that a socket lookup cannot find. It is pinned, and survives upgrades.
//!
//! It is a set-associative hash table of fixed size. One half has the flows that the host began,
//! and the other the entries that remote hosts can cause, so a flood cannot evict the host's flows.

use bytemuck::{Pod, Zeroable};

use crate::packet::Address;

/// The version in the name of the flows' folder. Each map in it also has a version of its own.
pub const LAYOUT: u32 = 1;

const HALF_LINES: u32 = 1 << 16;
/// The index of an extra line after both halves, which starts with the hash's [`Secret`].
pub const SECRET_LINE: u32 = 2 * HALF_LINES;
pub const WAYS: usize = 4;

/// One cache line.
pub type Line = [Entry; WAYS];
pub type Secret = [u64; 2];

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Entry {
    pub key: Key,
    pub status: Status,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// A flow that the host, or a container behind it, began.
    Flow,
    /// A local port that has recently answered a request.
    Service,
    /// An exchange that a remote host began, and that the policy admitted.
    Request,
    /// A datagram whose first fragment was admitted.
    Datagram,
    /// A connection with a valid SYN cookie, whose socket may not exist yet.
    Handshake,
    /// A SYN-ACK from a listener that XDP cannot find, such as a container's.
    SynAck,
}

/// A flow's 5-tuple, from this host's side. For a ping, both ports hold its identifier.
#[derive(Clone, Copy)]
pub struct Endpoints {
    pub local: Address,
    pub remote: Address,
    pub local_port: u16,
    pub remote_port: u16,
    pub proto: u8,
    pub is_ipv6: bool,
}

impl Endpoints {
    /// Clears the remote side, to make the key of a [`Kind::Service`].
    #[inline(always)]
    pub fn with_any_client(self) -> Self {
        Self { remote: Address::default(), remote_port: 0, ..self }
    }
}

/// A keyed hash of [`Endpoints`]. Bits 1 to 3 hold the [`Kind`], and bit 0 the half of the table.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Key(pub u64);

impl Key {
    #[inline(always)]
    pub fn of(kind: Kind, endpoints: &Endpoints, [start, factor]: Secret) -> Self {
        // Two rounds per word: with one, the next word could cancel a flip of the top bit.
        let round = |hash: u64| (hash ^ hash >> 32).wrapping_mul(factor | 1);
        let Endpoints { local, remote, local_port, remote_port, proto, is_ipv6 } = *endpoints;
        let ports = u64::from(local_port) << 16 | u64::from(remote_port);
        let rest = ports << 32 | u64::from(proto) << 8 | u64::from(is_ipv6);
        let mut hash = start;
        for word in [local.high, local.low, remote.high, remote.low, rest] {
            hash = round(round(hash ^ word));
        }
        Self(hash).as_kind(kind)
    }

    /// The key of another kind of entry for the same endpoints.
    #[inline(always)]
    pub const fn as_kind(self, kind: Kind) -> Self {
        let is_foreign = !matches!(kind, Kind::Flow | Kind::Service);
        Self(self.0 & !0xF | (kind as u64) << 1 | is_foreign as u64)
    }

    /// The key of a SYN-ACK between the same endpoints. It includes the expected acknowledgment
    /// number, which only a client that has received the SYN-ACK knows.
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

/// The phase of a flow. It decides how long the entry lasts after its latest packet.
#[derive(Clone, Copy)]
pub enum Phase {
    /// The entry was never used, or was ended early, for example by a reset from the host.
    Expired,
    /// For a fragmented datagram or a handshake.
    Brief,
    /// Nothing has come back yet.
    Unanswered,
    /// A reply has arrived. TCP uses this value only as [`Phase::RESET`].
    Answered,
    Open,
    Closing,
}

impl Phase {
    /// A plausible TCP reset has arrived. The flow is `Open` again if the local end keeps sending.
    pub const RESET: Self = Self::Answered;
}

/// The size of the table of [`Sequences`]: one for each entry in the host's half.
pub const SEQUENCE_SLOTS: u32 = HALF_LINES * WAYS as u32;

/// A tracked TCP connection's sequence numbers, to tell a real reset from a stray or forged one.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sequences {
    pub next_leaving: u32,
    pub next_arriving: u32,
}

/// An entry's value, in one word so that a store is atomic. From the top: the time of the latest
/// packet, the local port, the flag `SURPLUS`, and the [`Phase`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Status(pub u64);

impl Status {
    /// The entry's line already had a flow with this local port. A surplus entry evicts only other
    /// surplus entries, so a port with many clients cannot push out the flows of other ports.
    pub const SURPLUS: u64 = 8;
    pub const PHASE: u64 = 7;
    const TIME_SHIFT: u32 = 20;

    #[inline(always)]
    pub const fn new(phase: Phase, port: u16, now: u64) -> Self {
        Self(now << Self::TIME_SHIFT | (port as u64) << 4 | phase as u64)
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
    pub const fn is(self, phase: Phase) -> bool {
        self.0 & Self::PHASE == phase as u64
    }

    #[inline(always)]
    pub const fn with_phase(self, phase: Phase) -> Self {
        Self(self.0 & !Self::PHASE | phase as u64)
    }

    #[inline(always)]
    pub const fn with_time(self, now: u64) -> Self {
        Self(self.0 & ((1 << Self::TIME_SHIFT) - 1) | now << Self::TIME_SHIFT)
    }

    /// The timeouts are packed into one word, so that the verifier sees no branch per phase.
    #[inline(always)]
    pub const fn expires_at(self) -> u64 {
        // By phase, as powers of two: none, 2 s, 69 s, 137 s, 6.5 days, 137 s.
        const EXPONENTS: u64 = u64::from_le_bytes([0, 11, 16, 17, 29, 17, 0, 0]);
        self.time() + (1 << (EXPONENTS >> ((self.0 & Self::PHASE) * 8) & 31)) - 1
    }
}
