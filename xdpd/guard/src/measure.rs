//! The countermeasure against one attack vector of a flood, and the rule that applies it.

use std::fmt;

use xdpd_policy::{Action, Limit, Name, Per, Rate, Rule};

use crate::sample::Sample;
use crate::signature::Signature;
use crate::volume::Volume;

/// From the least harmful to the most. No remedy passes a packet that later rules would drop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remedy {
    Unwanted,
    Cookies,
    Signature,
    /// In packets per second.
    Limit {
        total: u64,
        per_source: u64,
    },
}

impl Remedy {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unwanted => "unwanted",
            Self::Cookies => "cookies",
            Self::Signature => "signature",
            Self::Limit { .. } => "limit",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Unwanted => "no socket wants these packets",
            Self::Cookies => "these SYNs complete no handshake",
            Self::Signature => "calm traffic does not look like this",
            Self::Limit { .. } => "real packets may look like this too",
        }
    }

    /// Estimates how much of `matched` the remedy would have stopped in `seconds`. `others` are the
    /// remaining samples, whose completed handshakes show how many SYNs were real.
    pub fn would_stop(self, matched: Volume, seconds: f64, others: &[Sample]) -> Volume {
        let spared = match self {
            Self::Unwanted | Self::Signature => return matched,
            Self::Cookies => {
                let handshakes = others.iter().filter(|sample| sample.ends_handshake);
                handshakes.map(|sample| 2.0 * sample.weight).sum()
            }
            Self::Limit { total, .. } => total as f64 * seconds,
        };
        match matched.packets() {
            packets if packets > spared => matched / (packets / (packets - spared)),
            _ => Volume::default(),
        }
    }

    /// The per-source limit comes first, so that a source above it does not use up the total limit.
    fn limits(self) -> Vec<Limit> {
        let Self::Limit { total, per_source } = self else { return Vec::new() };
        let limit = |count, per| {
            let rate = Rate::per_second(count);
            Limit { rate, burst: None, per, prefix4: None, prefix6: None, ban: None, over: None }
        };
        let own = (per_source < total).then(|| limit(per_source, Some(Per::Source)));
        own.into_iter().chain([limit(total, None)]).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Measure {
    pub remedy: Remedy,
    pub signature: Signature,
    /// The matches that make the rule safe. If the flood changes, the rule widens, but keeps these.
    pub core: Signature,
}

impl Measure {
    pub fn rule(&self, name: Name) -> Rule {
        let action = match self.remedy {
            Remedy::Unwanted | Remedy::Signature => Action::Drop,
            Remedy::Cookies | Remedy::Limit { .. } => Action::Continue,
        };
        Rule {
            limits: self.remedy.limits(),
            syncookies: self.remedy == Remedy::Cookies,
            comment: Some(self.remedy.reason().into()),
            ..Rule::new(name, self.signature.matches().cloned().collect(), action)
        }
    }

    /// Recovers the measure from a rule that an earlier run of the daemon has stored.
    pub fn of_rule(rule: &Rule) -> Self {
        let mut rates = rule.limits.iter().map(|limit| limit.rate.units_per_seconds().0);
        let remedy = match rates.next() {
            Some(per_source) => {
                Remedy::Limit { total: rates.next().unwrap_or(per_source), per_source }
            }
            None if rule.syncookies => Remedy::Cookies,
            None if rule.comment.as_deref() == Some(Remedy::Unwanted.reason()) => Remedy::Unwanted,
            None => Remedy::Signature,
        };
        let signature: Signature = rule.matches.iter().cloned().collect();
        Self { remedy, core: signature.clone(), signature }
    }

    /// The measure as flags of `xdpctl rule add`.
    pub fn flags(&self) -> String {
        let rule = Rule { comment: None, ..self.rule(Name::of_guard(0)) };
        format!("{} --action {}", rule.text().flags(), rule.action)
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.remedy {
            Remedy::Unwanted | Remedy::Signature => write!(f, "drop {}", self.signature),
            Remedy::Cookies => write!(f, "send cookies for {}", self.signature),
            Remedy::Limit { total, .. } => write!(f, "limit to {total}/s {}", self.signature),
        }
    }
}
