//! The options for reading a list, and how messages spell them.

use std::num::NonZeroUsize;
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::error::quote;

/// The maximum size of a list, both before and after decompression.
pub const MAX_LIST_BYTES: u64 = 1 << 30;
/// The maximum number of distinct prefixes.
pub const MAX_ENTRIES: usize = 16_777_216;

pub(crate) const FORMAT_RANGES: &str = "--format ranges (format = \"ranges\" in the config)";
pub(crate) const FORMAT_WORDS: &str = "--format words (format = \"words\" in the config)";
pub(crate) const FORMAT_RIR: &str = "--format rir (format = \"rir\" in the config)";
pub(crate) const FORMAT_MMDB: &str = "--format mmdb (format = \"mmdb\" in the config)";
pub(crate) const SKIP_INVALID: &str = "--skip-invalid (skip_invalid = true in the config)";
pub(crate) const ALLOW_EMPTY: &str = "--allow-empty (allow_empty = true in the config)";
pub(crate) const JSON_FIELD: &str = "--json-field NAME (json_field = \"NAME\" in the config)";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub format: Format,
    /// Count bad lines instead of refusing the list.
    pub skip_invalid: bool,
    /// Accept a list without entries.
    pub allow_empty: bool,
    /// The only JSON member to read: a name, or the end of a dotted path.
    pub json_field: Option<String>,
    /// The column in which a table has its addresses.
    pub column: Option<Column>,
    /// If not empty, only the networks of these countries are kept. `asns` works the same way.
    pub countries: Vec<Country>,
    pub asns: Vec<Asn>,
}

impl Options {
    /// Whether the list is filtered by country or autonomous system.
    pub fn selects(&self) -> bool {
        !self.countries.is_empty() || !self.asns.is_empty()
    }

    /// Refuses options that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        let is_database = matches!(self.format, Format::Rir | Format::Mmdb);
        if is_database && self.column.is_some() {
            return Err(format!("the format {} has no columns; leave out column", self.format));
        }
        let is_json = matches!(self.format, Format::Auto | Format::Ranges)
            && self.column.is_none()
            && !self.selects();
        if self.json_field.is_some() && !is_json {
            return Err("json_field goes with no format, column, countries or asns".into());
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display)]
#[display(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Auto,
    /// Two columns are the first and last address of a range.
    Ranges,
    /// Every address on a line.
    Words,
    /// A regional Internet registry's delegation statistics.
    Rir,
    /// A database in MaxMind's format.
    Mmdb,
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [Self::Auto, Self::Ranges, Self::Words, Self::Rir, Self::Mmdb];
        all.into_iter().find(|format| format.to_string() == text).ok_or_else(|| {
            let names = all.map(|format| format.to_string()).join(", ");
            format!("{} is not a list format; use {names}", quote(text))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Column {
    /// Counts from 1.
    Number(NonZeroUsize),
    Header(String),
}

impl FromStr for Column {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(number) => Ok(Self::Number(number)),
            Err(_) if text.contains(char::is_alphabetic) => Ok(Self::Header(text.into())),
            Err(_) => Err(quote(text) + " is not a column; give its number from 1, or its header"),
        }
    }
}

/// A two-letter code of ISO 3166.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("{}", _0.escape_ascii())]
pub struct Country([u8; 2]);

impl Country {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let letters: [u8; 2] = text.as_bytes().try_into().ok()?;
        let is_code = letters.iter().all(u8::is_ascii_alphabetic);
        is_code.then(|| Self(letters.map(|letter| letter.to_ascii_uppercase())))
    }
}

impl FromStr for Country {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text)
            .ok_or_else(|| quote(text) + " is not a country; give its two letters, like NZ")
    }
}

/// The number of an autonomous system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display("AS{_0}")]
pub struct Asn(pub u32);

impl Asn {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        text.strip_prefix("AS").or(text.strip_prefix("as")).unwrap_or(text).parse().ok().map(Self)
    }
}

impl FromStr for Asn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or_else(|| {
            format!("{} is not an autonomous system; write it like 64496 or AS64496", quote(text))
        })
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a whole number")]
pub(crate) enum Scalar {
    Text(String),
    Number(i64),
}

/// Serialises each type as its text, and deserialises it from a string or a number.
macro_rules! with_serde {
    ($($type:ty),+) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let parsed = match Scalar::deserialize(input)? {
                    Scalar::Text(text) => text.trim().parse(),
                    Scalar::Number(number) => number.to_string().parse(),
                };
                parsed.map_err(de::Error::custom)
            }
        }
    )+};
}

with_serde!(Format, Column, Country, Asn);
