//! Rate limits.

use std::fmt;
use std::str::FromStr;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

use crate::error::{Result, bail, quoted};
use crate::text::{keywords, text_value};

/// So that a bucket's time cannot overflow.
const MAX_BURST_SECONDS: u64 = 366 * 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rate {
    Packets { count: u64, seconds: u64 },
    BitsPerSecond(u64),
}

impl Rate {
    const PERIODS: [(&str, u64); 3] = [("/s", 1), ("/min", 60), ("/h", 3600)];
    const BIT_UNITS: [(&str, u64); 4] =
        [("gbit", 1_000_000_000), ("mbit", 1_000_000), ("kbit", 1000), ("bit", 1)];
    const MAX_PACKETS: u64 = 1_000_000_000;
    const MAX_BITS: u64 = 1_000_000_000_000;

    /// So many of a burst's units, packets or bytes, in so many seconds.
    pub fn units_per_seconds(self) -> (u64, u64) {
        match self {
            Self::Packets { count, seconds } => (count, seconds),
            Self::BitsPerSecond(bits) => (bits, 8),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let split = |unit: &str| text.strip_suffix(unit).map(str::trim);
        let bits = Self::BIT_UNITS.iter().find_map(|&(unit, scale)| {
            let number = split(unit).or(split(&format!("{unit}/s")))?;
            Some((number.parse::<f64>().ok()? * scale as f64).round() as u64)
        });
        if let Some(bits) = bits {
            return (8..=Self::MAX_BITS).contains(&bits).then_some(Self::BitsPerSecond(bits));
        }
        let (count, seconds) = Self::PERIODS
            .iter()
            .find_map(|&(unit, seconds)| Some((split(unit)?.parse().ok()?, seconds)))?;
        (1..=Self::MAX_PACKETS).contains(&count).then_some(Self::Packets { count, seconds })
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(&text.to_ascii_lowercase()).ok_or_else(|| {
            format!(
                "{} is not a rate; use 1 to 1000000000 packets like 200/s, 10/min or 5/h, \
                 or 8bit to 1000gbit like 500kbit or 100mbit",
                quoted(text)
            )
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = match *self {
            Self::Packets { count, seconds } => {
                Self::PERIODS.iter().find(|period| period.1 == seconds).map(|unit| (count, unit.0))
            }
            Self::BitsPerSecond(bits) => Self::BIT_UNITS
                .iter()
                .find(|(_, scale)| bits % scale == 0)
                .map(|&(unit, scale)| (bits / scale, unit)),
        };
        written.map_or(Err(fmt::Error), |(number, unit)| write!(f, "{number}{unit}"))
    }
}

text_value!(Rate);

keywords! {
    /// Who shares a bucket.
    Per, "a way to share a limit": Rule = "rule", Source = "src"
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub rate: Rate,
    pub burst: Option<u64>,
    pub per: Option<Per>,
    pub prefix4: Option<u32>,
    pub prefix6: Option<u32>,
}

impl Limit {
    /// In packets, or in bytes for a bit rate.
    pub fn burst(&self) -> u64 {
        let (units, seconds) = self.rate.units_per_seconds();
        self.burst.unwrap_or((units / seconds).max(1))
    }

    /// The IPv4 and IPv6 lengths of the source prefixes that get a bucket each.
    pub fn source_prefixes(&self) -> Option<(u32, u32)> {
        (self.per == Some(Per::Source))
            .then(|| (self.prefix4.unwrap_or(32), self.prefix6.unwrap_or(64)))
    }

    pub fn validate(&self) -> Result<()> {
        let (units, seconds) = self.rate.units_per_seconds();
        if self.burst() == 0 {
            bail!(Invalid, "a burst of 0 admits nothing; use the action drop, or a burst of 1");
        }
        if (self.burst() / units).saturating_mul(seconds) > MAX_BURST_SECONDS {
            bail!(Invalid, "the burst is more than a year's worth of {}; lower it", self.rate);
        }
        match self.source_prefixes() {
            Some((33.., _)) => bail!(Invalid, "prefix4 is at most 32"),
            Some((_, 129..)) => bail!(Invalid, "prefix6 is at most 128"),
            None if self.prefix4.or(self.prefix6).is_some() => {
                bail!(Invalid, "prefix4 and prefix6 need per = \"src\"")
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
