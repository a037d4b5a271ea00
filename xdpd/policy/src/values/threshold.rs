//! A level of traffic: a rate in packets, a rate in bits, or one of each.

use std::fmt;
use std::mem::discriminant;
use std::str::FromStr;

use itertools::Itertools;
use serde::de::DeserializeSeed;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Rate;
use crate::text::{AnyOf, OneOrMore, Value};

/// Traffic is above it when it is above either rate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Threshold(AnyOf<Rate>);

impl Threshold {
    pub fn new(packets_per_second: u64, bits_per_second: u64) -> Self {
        Self(
            [Rate::per_second(packets_per_second), Rate::BitsPerSecond(bits_per_second)]
                .into_iter()
                .collect(),
        )
    }

    fn of(rates: Vec<Rate>) -> Result<Self, String> {
        match rates.iter().map(discriminant).all_unique() {
            true => Ok(Self(rates.into_iter().collect())),
            false => Err("give one rate in packets, one in bits, or one of each, like \
                          [\"20000/s\", \"100mbit\"]"
                .into()),
        }
    }

    pub fn rates(&self) -> &[Rate] {
        &self.0
    }

    pub fn packets_per_second(&self) -> Option<f64> {
        self.0.iter().find_map(|rate| match *rate {
            Rate::Packets { count, seconds, .. } => Some(count as f64 / seconds as f64),
            Rate::BitsPerSecond(_) => None,
        })
    }

    /// Whether one of its rates is higher than `other`'s rate in the same unit.
    pub fn allows_more_than(&self, other: &Self) -> bool {
        let per_second = |rate: Rate| {
            let (units, seconds) = rate.units_per_seconds();
            units as f64 / seconds as f64
        };
        let is_higher = |own: &Rate| {
            other.0.iter().any(|&theirs| {
                discriminant(own) == discriminant(&theirs) && per_second(*own) > per_second(theirs)
            })
        };
        self.0.iter().any(is_higher)
    }

    /// Returns traffic as a multiple of the threshold. Both arguments are per second.
    pub fn load(&self, packets: f64, bytes: f64) -> f64 {
        self.0.iter().map(|rate| rate.share(packets, bytes)).fold(0.0, f64::max)
    }
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::of(AnyOf::parse(&[text])?.to_vec())
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().format(",").fmt(f)
    }
}

impl Value for Threshold {}

impl Serialize for Threshold {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(out)
    }
}

impl<'de> Deserialize<'de> for Threshold {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let parse = &|text: &str| AnyOf::parse(&[text]).map(|rates| rates.to_vec());
        let rates = OneOrMore { parse, takes_booleans: false }.deserialize(input)?;
        Self::of(rates).map_err(serde::de::Error::custom)
    }
}
