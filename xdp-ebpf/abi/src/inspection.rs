//! The data of the inspection stage: the parts of a rule that no lookup table can decide, and the
//! events that the stage sends to the daemon.

use bytemuck::{Pod, Zeroable};

use crate::packet::Packet;
use crate::trie::Root;

/// The value of the match field `state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Users see this as `none`.
    Unknown = 1,
    Established,
    Related,
    Listening,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Unknown, Self::Established, Self::Related, Self::Listening];

    pub fn from_value(value: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&state| state as u8 == value)
    }

    pub const fn word(self) -> &'static str {
        match self {
            Self::Unknown => "none",
            Self::Established => "established",
            Self::Related => "related",
            Self::Listening => "listening",
        }
    }
}

/// What the inspection stage has to test and do for one rule.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Checks {
    /// The rule's bit in [`Trace::continued`](crate::context::Trace::continued), or zero.
    pub continued: u64,
    /// The offsets of the `[source, destination]` [`Exceptions`], or zero.
    pub exceptions: [u32; 2],
    /// The offset of the [`PayloadTest`]s, or zero.
    pub payload: u32,
    /// A bit for each [`State`] that matches, or zero if the rule does not test `state`.
    pub states: u8,
    pub logs: u8,
    /// The flags `COOKIES` and `NO_REPEATS`.
    pub syncookies: u8,
    /// A bit for each limit that bans.
    pub bans: u8,
    /// A bit for each value of `known` that matches, or zero if the rule does not test it.
    pub known: u8,
    /// A bit for each limit that has `over = "challenge"`.
    pub truncates: u8,
    /// The rule's only limit has `over = "shed"`. Its action then has no `limit_count`.
    pub sheds: u8,
    /// The rule's `state` holds for a source that the filter of sources calls a stranger.
    pub state_fits_strangers: u8,
    pub unused: [u8; 4],
    /// The same test as `payload`, for a rule that has [`Action::TESTS_START`](crate::tables::Action).
    pub start: StartTest,
}

/// A test of the first 8 bytes of a UDP payload, which is simple enough for the fast path.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct StartTest {
    pub bytes: u64,
    pub mask: u64,
    /// One if the rule matches when the bytes are equal, and zero if it does when they differ.
    pub matches_if_equal: u64,
}

impl Checks {
    pub const COOKIES: u8 = 1;
    /// Drop a SYN that is already in the listener's SYN queue, even if the queue has room. A flood
    /// from few ports never fills the queue, so it would never trigger cookies. For a server on
    /// another host, challenge the known sources too.
    pub const NO_REPEATS: u8 = 2;
}

/// The `!` values of an address match, where the tables cannot express them: for example, when the
/// match mixes prefixes and sets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Exceptions {
    pub sets: u64,
    /// IPv4 and IPv6 tries, which give 1 inside a prefix.
    pub roots: [Root; 2],
}

pub const MAX_PAYLOAD_BYTES: usize = 32;
pub const MAX_PAYLOAD_TESTS: usize = 16;

/// One step in matching a payload.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PayloadTest {
    pub bytes: [u64; MAX_PAYLOAD_BYTES / 8],
    /// Zero beyond `length`.
    pub mask: [u64; MAX_PAYLOAD_BYTES / 8],
    pub offset: u32,
    pub length: u16,
    /// What follows `[on failure, on success]`: a later test's index, `MATCH` or `NO_MATCH`.
    pub next: [u8; 2],
}

impl PayloadTest {
    pub const MATCH: u8 = 0xFF;
    pub const NO_MATCH: u8 = 0xFE;
}

/// xdpd's ICMP error quotes at most this many bytes of the rejected packet.
pub const QUOTED_BYTES: usize = 128;
/// A DNS header and the longest question, rounded up to whole words.
pub const DNS_BYTES: usize = 272;

/// The inspection stage's part of the context.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Inspection {
    /// The offset of the current rule's action, or zero for the interface's default.
    pub rule: u32,
    /// Not zero once a rate limit has refused the packet. It becomes [`Event::limit`].
    pub is_limited: u32,
    /// For `explain`: the [`State`] to assume for the packet, or zero to look it up.
    pub assumed_state: u32,
    /// The OR of [`Checks::syncookies`] over the rules that the packet has matched.
    pub syncookies: u32,
    /// These three are copied from the SYN's [`ReturnPath`](crate::return_paths::ReturnPath).
    pub syn_ack_macs: [u32; 3],
    pub syn_ack_mss: u16,
    pub send_limit: u16,
    /// A SYN cookie, a SYN proof's acknowledgment number, or the length of a truncated DNS answer.
    pub cookie: u32,
    /// Not zero if the listener uses the host's default window scale.
    pub has_usual_scale: u32,
    pub syn_options: SynOptions,
    /// Scratch space for a kernel socket's pointer.
    pub socket: u64,
    /// Scratch space for a socket lookup's tuple, for payload bytes, or for an IP header.
    pub header: [u32; 10],
    /// Scratch space for a TCP header with options, with padding for reads past their end.
    pub tcp: [u8; 80],
    /// The TCP, UDP or ICMP part of the reply that is being built.
    pub reply: [u32; 2 + DNS_BYTES / 4],
    /// The [`Outcome`](crate::outcomes::Outcome) of a challenge that the packet has failed, or zero.
    pub challenged: u32,
    /// For `explain`: the value of [`Trace::known`](crate::context::Trace::known) to assume, or zero.
    pub assumed_known: u32,
}

/// The TCP options in a client's SYN.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SynOptions {
    /// In network order.
    pub timestamp: u32,
    pub has_timestamp: u8,
    pub has_sack: u8,
    pub has_scale: u8,
    pub scale: u8,
}

/// The TCP options that the host's sysctls let a cookie offer. All zeros means none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct CookieOptions {
    /// SACK and window scaling need timestamps, because a cookie encodes them in the timestamp.
    pub has_timestamp: u8,
    pub has_sack: u8,
    pub has_scale: u8,
    pub scale: u8,
}

pub const LOG_LINES_PER_SECOND: usize = 10;
pub const REJECTS_PER_SECOND: u64 = 1000;
pub const BANS_PER_SECOND: u64 = 1000;

/// The rate limits on one rule's log lines and reject replies.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Throttle {
    /// Packets that were not logged. The next log line, or the daemon, takes and resets the count.
    pub left_out: u64,
    pub lines: u64,
    /// The token bucket for rejects, as the time in nanoseconds at which it is full again.
    pub rejects_paid_at: u64,
    /// A ring of the latest log lines' times in milliseconds, indexed by the count `lines`.
    pub line_times: [u32; LOG_LINES_PER_SECOND],
}

/// The throttles and settings that all rules share.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shared {
    /// A [`CookieOptions`], in one word so that a store is atomic.
    pub cookie_options: u32,
    /// Not zero if netfilter tracks connections. It would not see a cookie's handshake begin.
    pub has_conntrack: u32,
    pub bans_paid_at: u64,
    /// For `default = "reject"`.
    pub rejects_paid_at: u64,
    /// Hashes of the sources that were just reported for a ban, to suppress duplicates.
    pub reported: [u64; 4096],
}

/// A packet that the daemon has to log, or whose source it has to ban.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    pub packet: Packet,
    /// How many of the rule's packets were not logged since its last line.
    pub left_out: u64,
    /// The slots of the rule and of the interface.
    pub rule: u16,
    pub interface: u16,
    pub is_ban: u16,
    /// The position, plus one, of the limit that refused the packet, or zero.
    pub limit: u16,
}
