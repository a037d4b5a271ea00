//! Rate limits.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use xdpd_lists::{Family, Prefix};

use crate::error::{Result, bail};
use crate::text::keywords;
use crate::values::rate::MAX_SECONDS;
use crate::{Rate, Seconds};

keywords! {
    /// Which packets share a bucket: all of the rule's, or those of one source or destination.
    Per, "a way to share a limit": Rule = "rule", Source = "src", Destination = "dst"
}

keywords! {
    /// What becomes of the packets over a limit. `challenge` gives DNS queries a truncated answer,
    /// and `shed` drops strangers before known clients.
    Over, "a way to treat packets over a limit": Drop = "drop", Challenge = "challenge", Shed = "shed"
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub rate: Rate,
    pub burst: Option<u64>,
    pub per: Option<Per>,
    pub prefix4: Option<u32>,
    pub prefix6: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ban: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub over: Option<Over>,
}

impl Limit {
    /// One bucket for all of a rule's packets, with the default burst.
    pub fn new(rate: Rate) -> Self {
        Self { rate, burst: None, per: None, prefix4: None, prefix6: None, ban: None, over: None }
    }

    pub fn over(&self) -> Over {
        self.over.unwrap_or_default()
    }

    /// In packets, or in bytes for a bit rate. The default is one second's worth. For a quota like
    /// `3/10min`, or with a ban, it is the whole count: `10/min` bans nobody for under 10 packets.
    pub fn burst(&self) -> u64 {
        let (units, seconds) = self.rate.units_per_seconds();
        self.burst.unwrap_or(match self.rate {
            Rate::Packets { count, is_quota, .. } if is_quota || self.ban.is_some() => count,
            _ => (units / seconds).max(1),
        })
    }

    pub fn per(&self) -> Per {
        self.per.unwrap_or_default()
    }

    /// The IPv4 and IPv6 lengths of the prefixes that get a bucket each. IPv6 defaults to /64 per
    /// source, since a client has a whole /64. Per destination it defaults to /128, since each
    /// address is a separate target.
    pub fn prefix_lengths(&self) -> Option<(u32, u32)> {
        let usual6 = match self.per() {
            Per::Rule => return None,
            Per::Source => 64,
            Per::Destination => 128,
        };
        Some((self.prefix4.unwrap_or(32), self.prefix6.unwrap_or(usual6)))
    }

    /// Returns the prefix whose addresses share a bucket with `address`.
    pub fn around(&self, address: Prefix) -> Prefix {
        let (v4, v6) = self.prefix_lengths().unwrap_or_default();
        address.widened(if address.family() == Family::V4 { v4 } else { v6 } as u8)
    }

    pub fn validate(&self) -> Result<()> {
        let (units, seconds) = self.rate.units_per_seconds();
        if self.burst() == 0 {
            bail!(Invalid, "a burst of 0 admits nothing; use the action drop, or a burst of 1");
        }
        if (self.burst() / units).saturating_mul(seconds) > MAX_SECONDS {
            bail!(Invalid, "the burst is more than a year's worth of {}; lower it", self.rate);
        }
        match self.prefix_lengths() {
            _ if self.ban.is_some() && self.per() != Per::Source => {
                bail!(Invalid, "ban needs per = \"src\", since it is a source that gets banned")
            }
            Some(_) if self.over() == Over::Shed => {
                bail!(Invalid, "over = \"shed\" shares one rate among all sources; remove per")
            }
            _ if self.over() == Over::Shed && self.burst() != Self::new(self.rate).burst() => {
                bail!(Invalid, "over = \"shed\" sets each client's burst by itself; remove burst")
            }
            Some((33.., _)) => bail!(Invalid, "prefix4 is at most 32"),
            Some((_, 129..)) => bail!(Invalid, "prefix6 is at most 128"),
            None if self.prefix4.or(self.prefix6).is_some() => {
                bail!(Invalid, "prefix4 and prefix6 need per = \"src\" or \"dst\"")
            }
            _ => Ok(()),
        }
    }
}

/// Reads one limit, or a list of them.
pub fn one_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Limit>, D::Error> {
    struct Limits;

    impl<'de> Visitor<'de> for Limits {
        type Value = Vec<Limit>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a table like { rate = \"200/s\" }, or a list of them")
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<Limit>, A::Error> {
            Limit::deserialize(MapAccessDeserializer::new(map)).map(|limit| vec![limit])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<Limit>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(list))
        }
    }

    input.deserialize_any(Limits)
}
