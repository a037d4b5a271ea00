//! One countermeasure, and the rule that applies it.

use std::fmt;

use serde::{Deserialize, Serialize};
use xdpd_policy::{Action, Limit, Name, Over, Rate, Rule};

use crate::evidence::{Evidence, Vector};
use crate::packets::Signature;

/// No remedy passes a packet that later rules would drop.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// Drops what nothing here waits for.
    Unwanted,
    /// Drops what looks unlike any request that the service has answered.
    Signature,
    Challenge,
    /// Challenges a few DNS clients, to find out whether they are real. That is no attack yet.
    Probe,
    /// For SYNs that are forged in the names of known sources, whom no challenge would stop.
    Cookies,
    Limit(Rate),
    Shed(Rate),
}

impl Remedy {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unwanted => "unwanted",
            Self::Signature => "signature",
            Self::Challenge | Self::Probe => "challenge",
            Self::Cookies => "cookies",
            Self::Limit(_) => "limit",
            Self::Shed(_) => "shed",
        }
    }

    pub fn drops(self) -> bool {
        matches!(self, Self::Unwanted | Self::Signature)
    }

    /// Whether the rule lets a few packets through, whose fate shows if it is still needed.
    pub fn trickles(self) -> bool {
        self.drops() || self == Self::Challenge
    }
}

/// A vector has at most one measure in each layer. A packet meets the layers in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    /// Drops for signatures, numbered from zero.
    Signature(u8),
    /// The measure that covers the vector as a whole.
    Base,
    /// The same for sources that are known.
    Known,
    /// Limits, numbered from zero.
    Limit(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    pub vector: Vector,
    pub layer: Layer,
    pub remedy: Remedy,
    pub evidence: Evidence,
    /// Not serialised: the stored rule has these matches.
    #[serde(skip)]
    pub signature: Signature,
}

impl Measure {
    pub fn rule(&self, name: Name) -> Rule {
        let (action, limit) = match self.remedy {
            Remedy::Unwanted | Remedy::Signature => (Action::Drop, None),
            Remedy::Challenge | Remedy::Probe => (Action::Challenge, None),
            Remedy::Cookies => (Action::Continue, None),
            Remedy::Limit(rate) => (Action::Continue, Some(Limit::new(rate))),
            Remedy::Shed(rate) => {
                (Action::Continue, Some(Limit { over: Some(Over::Shed), ..Limit::new(rate) }))
            }
        };
        Rule {
            limits: limit.into_iter().collect(),
            syncookies: self.remedy == Remedy::Cookies,
            trickle: self.remedy.trickles(),
            comment: Some(self.reason().into()),
            ..Rule::new(name, self.signature.matches().cloned().collect(), action)
        }
    }

    pub fn reason(&self) -> &'static str {
        match self.remedy {
            Remedy::Probe => "to see whether a rush of new DNS clients is real",
            _ => self.evidence.reason(),
        }
    }

    /// The measure as flags of `xdpctl rule add`. An operator's rule has no use for a trickle.
    pub fn flags(&self) -> String {
        let rule = Rule { comment: None, trickle: false, ..self.rule(Name::of_guard(0)) };
        format!("{} --action {}", rule.text().flags(), rule.action)
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signature = &self.signature;
        match self.remedy {
            Remedy::Unwanted | Remedy::Signature => write!(f, "drop {signature}"),
            Remedy::Challenge | Remedy::Probe => write!(f, "challenge {signature}"),
            Remedy::Cookies => write!(f, "send cookies for {signature}"),
            Remedy::Limit(rate) => write!(f, "limit to {rate} {signature}"),
            Remedy::Shed(rate) => write!(f, "shed above {rate} {signature}"),
        }
    }
}
