//! The one table of how a packet can end: its verdict, its counter and its name in reports.

use crate::ledger::OUTCOMES;

/// XDP's verdicts with the kernel's numbers, and one of xdpd's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Aborted,
    Drop,
    Pass,
    Tx,
    Redirect,
    /// A tail call to another program decides.
    Program,
}

impl Verdict {
    /// In the order in which reports list them.
    pub const WORDS: [&str; 6] = [
        Self::Pass.word(),
        Self::Drop.word(),
        Self::Tx.word(),
        Self::Redirect.word(),
        Self::Aborted.word(),
        Self::Program.word(),
    ];

    pub const fn word(self) -> &'static str {
        match self {
            Self::Aborted => "aborted",
            Self::Drop => "drop",
            Self::Pass => "pass",
            Self::Tx => "tx",
            Self::Redirect => "redirect",
            Self::Program => "program",
        }
    }
}

/// The label that reports give an outcome, besides its verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    None,
    Reason(&'static str),
    Target(&'static str),
    /// The frame was turned into this kind of reply.
    Reply(&'static str),
    /// Passed, because this kind of target was missing.
    Fallback(&'static str),
    /// Dropped, because this kind of target was missing.
    NoTarget(&'static str),
}

impl Detail {
    pub const fn word(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Reason(word) | Self::Target(word) | Self::Reply(word) => word,
            Self::Fallback(_) => "fallback",
            Self::NoTarget(_) => "no_target",
        }
    }
}

const VERDICT_BITS: u32 = 3;

macro_rules! outcomes {
    ($($(#[$doc:meta])* $counter:literal $name:ident => $verdict:ident, $detail:expr;)+) => {
        /// How a packet ended. The value is `counter << 3 | verdict`, so the programs get the
        /// counter and the verdict without a branch.
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Outcome {
            $($(#[$doc])* $name = $counter << VERDICT_BITS | Verdict::$verdict as u32),+
        }

        impl Outcome {
            pub const ALL: [Self; [$($counter),+].len()] = [$(Self::$name),+];

            pub const fn verdict(self) -> Verdict {
                match self {
                    $(Self::$name => Verdict::$verdict),+
                }
            }

            pub const fn detail(self) -> Detail {
                use Detail::*;
                match self {
                    $(Self::$name => $detail),+
                }
            }
        }
    };
}

// The counters are pinned across upgrades, so never change a row's number.
outcomes! {
    0 Pass => Pass, None;
    1 DropRule => Drop, Reason("rule");
    2 DropBlock => Drop, Reason("block");
    3 DropDefault => Drop, Reason("default");
    4 DropLimit => Drop, Reason("limit");
    5 DropMalformed => Drop, Reason("malformed");
    6 DropNoTarget => Drop, NoTarget("forward");
    7 Tx => Tx, None;
    8 Aborted => Aborted, None;
    9 RedirectCpu => Redirect, Target("cpu");
    10 FallbackCpu => Pass, Fallback("cpu");
    11 RedirectForward => Redirect, Target("forward");
    /// A forward in generic mode, for which the kernel reports no transmit.
    12 RedirectForwardGeneric => Redirect, Target("forward");
    /// A native forward to several devices, which raises a transmit event for each copy.
    13 RedirectBroadcast => Redirect, Target("forward");
    14 RedirectRoute => Redirect, Target("route");
    15 RedirectRouteGeneric => Redirect, Target("route");
    16 FallbackRoute => Pass, Fallback("route");
    17 RedirectXsk => Redirect, Target("xsk");
    18 FallbackXsk => Pass, Fallback("xsk");
    19 Program => Program, None;
    20 FallbackProgram => Pass, Fallback("program");
    /// Counted whether or not a reset or an ICMP error is sent back.
    21 DropReject => Drop, Reason("reject");
    22 SynCookie => Tx, Reply("syncookie");
    /// The CPU's queue was full, except for the places reserved for priority traffic.
    23 DropCongestion => Drop, Reason("congestion");
    /// A stranger's packet that got no reply. Its sender may try again.
    24 DropChallenge => Drop, Reason("challenge");
    25 SynProof => Tx, Reply("syn_proof");
    26 Truncated => Tx, Reply("truncated");
}

const _: () = {
    assert!(Outcome::ALL.len() <= OUTCOMES, "the ledger has no counter left");
    assert!(OUTCOMES <= u64::BITS as usize, "a tap has no bit for some counters");
    let mut counter = 0;
    while counter < Outcome::ALL.len() {
        assert!(Outcome::ALL[counter].counter() == counter, "the rows are out of order");
        counter += 1;
    }
};

impl Outcome {
    /// Its position in [`Outcomes`](crate::ledger::Outcomes).
    #[inline(always)]
    pub const fn counter(self) -> usize {
        Self::split(self as u32).0 as usize
    }

    /// What the program returns to the kernel, for any outcome but [`Outcome::Program`].
    #[inline(always)]
    pub const fn xdp_action(self) -> u32 {
        Self::split(self as u32).1
    }

    /// The counter and the XDP action of an outcome that was stored as a number.
    #[inline(always)]
    pub const fn split(value: u32) -> (u32, u32) {
        (value >> VERDICT_BITS, value & ((1 << VERDICT_BITS) - 1))
    }

    /// Whether the policy stopped the packet, by a drop or with a challenge. A congestion drop
    /// does not count: the policy admitted that packet, so it may be part of an unfiltered flood.
    pub const fn is_stopped(self) -> bool {
        Self::stops(self as u32)
    }

    /// [`Self::is_stopped`] for an outcome that was stored as a number.
    #[inline(always)]
    pub const fn stops(value: u32) -> bool {
        Self::split(value).1 <= Verdict::Drop as u32 && value != Self::DropCongestion as u32
            || Self::asks_for_proof(value)
    }

    /// Whether an outcome that was stored as a number turns the packet into a challenge or a cookie.
    #[inline(always)]
    pub const fn asks_for_proof(value: u32) -> bool {
        value == Self::SynCookie as u32
            || value == Self::SynProof as u32
            || value == Self::Truncated as u32
    }

    /// Whether `forward:` or `route` has sent the packet out of a device.
    #[inline(always)]
    pub const fn is_forwarded(self) -> bool {
        self.counter() >= Self::RedirectForward.counter()
            && self.counter() <= Self::RedirectRouteGeneric.counter()
    }

    pub fn from_value(value: u32) -> Self {
        Self::ALL.get(Self::split(value).0 as usize).copied().unwrap_or(Self::Aborted)
    }
}
