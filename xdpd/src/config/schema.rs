//! The shape of the config file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use xdpd_lists::{Asn, Column, Country, Format};
use xdpd_policy::text::AnyOf;
use xdpd_policy::{
    AddressMatch, Addresses, ApiConfig, Crowdsec, DeviceName, Fleet, Forward, Guard, Interface,
    Name, Pool, Rule, Seconds, Sflow, Share, Time, Url,
};

pub const VERSION: i64 = 1;
pub const MAX_BYTES: usize = 16 << 20;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Document {
    pub version: Option<i64>,
    #[serde(skip_serializing)]
    pub include: Vec<PathBuf>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub interfaces: BTreeMap<DeviceName, Interface>,
    #[serde(skip_serializing_if = "Guard::is_unset")]
    pub guard: Guard,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sets: BTreeMap<Name, SetSection>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: BTreeMap<Name, Pool>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub forwards: BTreeMap<Name, Forward>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Arc<Rule>>,
    pub api: Option<ApiConfig>,
    pub sflow: Option<Sflow>,
    pub fleet: Option<Fleet>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SetSection {
    #[serde(skip_serializing_if = "is_default")]
    pub files: Vec<PathBuf>,
    #[serde(skip_serializing_if = "is_default")]
    pub urls: Vec<Url>,
    pub refresh: Option<Seconds>,
    pub headers_file: Option<PathBuf>,
    pub max_shrink: Option<Share>,
    #[serde(skip_serializing_if = "is_default")]
    pub format: Format,
    pub column: Option<Column>,
    #[serde(skip_serializing_if = "is_default")]
    pub countries: AnyOf<Country>,
    #[serde(skip_serializing_if = "is_default")]
    pub asns: AnyOf<Asn>,
    #[serde(skip_serializing_if = "is_default")]
    pub skip_invalid: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub allow_empty: bool,
    pub json_field: Option<String>,
    pub min_prefix4: Option<u8>,
    pub min_prefix6: Option<u8>,
    #[serde(skip_serializing_if = "is_default")]
    pub exclude: Vec<AddressMatch>,
    #[serde(skip_serializing_if = "is_default")]
    pub entries: Vec<InlineEntry>,
    pub crowdsec: Option<Crowdsec>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// `"192.0.2.1"`, or `{ prefix = "192.0.2.1", expires_at = "..." }`.
#[derive(PartialEq)]
pub struct InlineEntry(pub EntryTable);

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EntryTable {
    pub prefix: Addresses,
    pub expires_at: Option<Time>,
}

impl Serialize for InlineEntry {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0.expires_at {
            Some(_) => self.0.serialize(out),
            None => self.0.prefix.serialize(out),
        }
    }
}

impl<'de> Deserialize<'de> for InlineEntry {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(EntryVisitor).map(Self)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = EntryTable;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an address, prefix or range in quotes, or a table with prefix and expires_at")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<EntryTable, E> {
        Ok(EntryTable { prefix: text.trim().parse().map_err(E::custom)?, expires_at: None })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<EntryTable, A::Error> {
        EntryTable::deserialize(MapAccessDeserializer::new(map))
    }
}
