//! What each of the program's outcomes is called in counters, captures and explanations.

use xdpd_abi::ledger::Outcome;

pub const ACTIONS: [&str; 5] = ["pass", "drop", "tx", "redirect", "aborted"];

/// What an outcome counts as, besides its action.
pub enum Detail {
    None,
    Reason(&'static str),
    Target(&'static str),
    Fallback(&'static str),
    /// Dropped, because this kind of target was missing.
    NoTarget(&'static str),
}

/// In the order of their numbers.
pub const OUTCOMES: [(Outcome, &str, Detail); 19] = [
    (Outcome::Pass, "pass", Detail::None),
    (Outcome::DropRule, "drop", Detail::Reason("rule")),
    (Outcome::DropBlock, "drop", Detail::Reason("block")),
    (Outcome::DropDefault, "drop", Detail::Reason("default")),
    (Outcome::DropLimit, "drop", Detail::Reason("limit")),
    (Outcome::DropMalformed, "drop", Detail::Reason("malformed")),
    (Outcome::DropNoTarget, "drop", Detail::NoTarget("forward")),
    (Outcome::Tx, "tx", Detail::None),
    (Outcome::Aborted, "aborted", Detail::None),
    (Outcome::RedirectCpu, "redirect", Detail::Target("cpu")),
    (Outcome::FallbackCpu, "pass", Detail::Fallback("cpu")),
    (Outcome::RedirectForward, "redirect", Detail::Target("forward")),
    (Outcome::RedirectForwardGeneric, "redirect", Detail::Target("forward")),
    (Outcome::RedirectBroadcast, "redirect", Detail::Target("forward")),
    (Outcome::RedirectRoute, "redirect", Detail::Target("route")),
    (Outcome::RedirectRouteGeneric, "redirect", Detail::Target("route")),
    (Outcome::FallbackRoute, "pass", Detail::Fallback("route")),
    (Outcome::RedirectXsk, "redirect", Detail::Target("xsk")),
    (Outcome::FallbackXsk, "pass", Detail::Fallback("xsk")),
];

const _: () = {
    let mut number = 0;
    while number < OUTCOMES.len() {
        assert!(OUTCOMES[number].0 as usize == number);
        number += 1;
    }
};

pub fn by_number(number: u32) -> &'static (Outcome, &'static str, Detail) {
    OUTCOMES.get(number as usize).unwrap_or(&OUTCOMES[Outcome::Aborted as usize])
}

impl Detail {
    pub fn word(&self) -> &'static str {
        match self {
            Self::None => "",
            Self::Reason(word) | Self::Target(word) => word,
            Self::Fallback(_) => "fallback",
            Self::NoTarget(_) => "no_target",
        }
    }
}
