//! What the inspection stage works with: the parts of a rule that no table answers, and what it
//! tells the daemon.

use bytemuck::{Pod, Zeroable};

use crate::packet::Packet;
use crate::trie::Root;

/// The value of the field `state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// None of the others.
    Unknown = 1,
    Established,
    Related,
    Listening,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Unknown, Self::Established, Self::Related, Self::Listening];

    pub fn from_value(value: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&it| it as u8 == value)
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

/// The rest of an inspected rule.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Checks {
    /// Its bit in [`Trace::continued`](crate::context::Trace::continued), or zero.
    pub continued: u64,
    /// For the source and the destination, the offset of its [`Exceptions`], or zero.
    pub exceptions: [u32; 2],
    /// The offset of its [`PayloadTest`]s, or zero.
    pub payload: u32,
    /// A bit for each [`State`] that matches, or zero for any packet.
    pub states: u8,
    pub logs: u8,
    /// The constants below.
    pub syncookies: u8,
    /// A bit for each limit that bans.
    pub bans: u8,
}

impl Checks {
    pub const COOKIES: u8 = 1;
    /// A SYN that the kernel has queued already is dropped even while the queue has room. A flood
    /// from few ports would never fill it.
    pub const NO_REPEATS: u8 = 2;
}

/// The `!` values of an address that mixes prefixes and sets. Either kind alone fits into the tables.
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
    /// What follows a failure and a success: the number of a later test, or a constant below.
    pub next: [u8; 2],
}

impl PayloadTest {
    pub const MATCH: u8 = 0xFF;
    pub const NO_MATCH: u8 = 0xFE;
}

/// An ICMP error quotes at most so much of a packet.
pub const QUOTED_BYTES: usize = 128;

/// The stage's part of the context.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Inspection {
    /// The offset of the action of the rule in hand. Zero stands for the interface's default.
    pub rule: u32,
    /// Not zero once a limit has refused the packet.
    pub is_limited: u32,
    /// For an explanation: the [`State`] to take the packet to have, or zero.
    pub assumed_state: u32,
    /// The [`Checks::syncookies`] of all the rules that it has matched.
    pub syncookies: u32,
    /// From the [`ReturnPath`](crate::return_paths::ReturnPath) of a SYN.
    pub syn_ack_macs: [u32; 3],
    pub syn_ack_mss: u16,
    pub send_limit: u16,
    pub cookie: u32,
    /// Not zero if the listener's window scale is the host's.
    pub has_usual_scale: u32,
    pub syn_options: SynOptions,
    /// Room for a socket's address in the kernel.
    pub socket: u64,
    /// Room for a connection's ends, for bytes of the payload, or for an IP header.
    pub header: [u32; 10],
    /// Room for a TCP header with its options, and to read beyond them.
    pub tcp: [u8; 80],
    /// What follows the IP header of a reply.
    pub reply: [u32; 2 + QUOTED_BYTES / 4],
}

/// What a client has offered.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SynOptions {
    /// As it is on the wire.
    pub timestamp: u32,
    pub has_timestamp: u8,
    pub has_sack: u8,
    pub has_scale: u8,
    pub scale: u8,
}

/// What the host's sysctls let a cookie offer. All zeros allow none of it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct CookieOptions {
    /// The other two travel in the timestamp.
    pub has_timestamp: u8,
    pub has_sack: u8,
    pub has_scale: u8,
    pub scale: u8,
}

pub const LOG_LINES_PER_SECOND: usize = 10;
pub const REJECTS_PER_SECOND: u64 = 1000;
pub const BANS_PER_SECOND: u64 = 1000;

/// What keeps one rule's log lines and rejections in bounds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Throttle {
    /// Packets without a log line, until a line or the daemon takes the count.
    pub left_out: u64,
    pub lines: u64,
    /// In nanoseconds, when the rejections so far are paid off.
    pub rejects_paid_at: u64,
    /// The times of the latest lines in milliseconds, by `lines` modulo their number.
    pub line_times: [u32; LOG_LINES_PER_SECOND],
}

/// The same for all rules together.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shared {
    /// A [`CookieOptions`], in one word so that it changes at once.
    pub cookie_options: u32,
    pub unused: u32,
    pub bans_paid_at: u64,
    /// For `default = "reject"`.
    pub rejects_paid_at: u64,
    /// Hashes of the sources that have just been reported for a ban.
    pub reported: [u64; 4096],
}

/// A packet that the daemon has to log, or whose source it has to ban.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    pub packet: Packet,
    /// The rule's packets that got no line since the last one.
    pub left_out: u64,
    /// The slots of the rule and of the interface.
    pub rule: u16,
    pub interface: u16,
    pub is_ban: u16,
    /// The position plus one of the limit that refused it, or zero.
    pub limit: u16,
}
