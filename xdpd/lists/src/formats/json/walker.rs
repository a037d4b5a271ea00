//! Picks the addresses out of JSON values.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::non_addresses::NonAddresses;
use crate::Block;
use crate::collector::Collector;
use crate::error::{Error, Result, quote};
use crate::options::JSON_FIELD;
use crate::values::address;
use crate::values::block::Flaw;

const MAX_DEPTH: usize = 64;
const MAX_KEY_BYTES: usize = 64 << 10;
/// Keys that hold a prefix length. A bare address beside one is only half of the entry.
const LENGTH_KEYS: [&str; 8] =
    ["len", "prefixlen", "prefix_len", "prefix_length", "prefix", "cidr", "mask", "netmask"];

/// State shared by `ByteReader`, which feeds the JSON parser, and `Walker`, which the parser calls.
#[derive(Default)]
pub(super) struct Progress {
    /// The line of the last byte read, not counting line endings.
    pub line: Cell<u64>,
    /// The size so far of the current value. It is limited, as the parser buffers whole strings.
    pub value_bytes: Cell<usize>,
}

pub(super) struct Walker<'a, 'out> {
    collector: &'a mut Collector<'out>,
    field: Option<&'a str>,
    progress: &'a Progress,
    /// The keys that lead to the current value, each after a dot.
    path: String,
    /// The error that stopped the walk. It is kept here because serde's error type cannot carry it.
    pub refusal: Option<Error>,
    saw_unselected_address: bool,
    past_first_document: bool,
    non_addresses: NonAddresses,
    /// The value of the latest member named `expires_at`.
    expiry: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct Context {
    depth: usize,
    /// Whether the value is under the member that `json_field` names.
    selected: bool,
    /// Whether the value is inside an array, or in a JSON Lines document after the first.
    in_record: bool,
}

/// What a value turned out to hold.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    Nothing,
    /// A number that could be a prefix length.
    SmallNumber,
    Host,
    Network,
    InObject,
    InArray,
}

impl Found {
    fn is_entry(self) -> bool {
        matches!(self, Self::Host | Self::Network)
    }

    fn has_entries(self) -> bool {
        !matches!(self, Self::Nothing | Self::SmallNumber)
    }

    /// Whether two members with addresses make an object ambiguous. Two arrays (v4 and v6) do not.
    fn conflicts(self, other: Self, context: Context) -> bool {
        self.is_entry()
            || other.is_entry()
            || (context.in_record && self == Self::InObject && other == Self::InObject)
    }
}

impl<'a, 'out> Walker<'a, 'out> {
    pub(super) fn new(
        collector: &'a mut Collector<'out>,
        field: Option<&'a str>,
        progress: &'a Progress,
    ) -> Self {
        Self {
            collector,
            field,
            progress,
            path: String::new(),
            refusal: None,
            saw_unselected_address: false,
            past_first_document: false,
            non_addresses: NonAddresses::default(),
            expiry: None,
        }
    }

    pub(super) fn document<'de, D: de::Deserializer<'de>>(
        &mut self,
        parser: D,
    ) -> Result<(), D::Error> {
        let context = Context { in_record: self.past_first_document, ..Context::default() };
        self.past_first_document = true;
        Value { walker: self, context }.deserialize(parser).map(drop)
    }

    /// Fails if all addresses were outside `json_field`, so that a typo never gives an empty list.
    pub(super) fn finish(self) -> Result {
        self.non_addresses.finish(self.collector);
        if self.saw_unselected_address && !self.collector.has_entries {
            let field = quote(self.field.unwrap_or_default());
            let cause = format!("no addresses are under {field}, but other fields hold some");
            return Err(Error::whole(format!("{cause}: check {JSON_FIELD}")));
        }
        Ok(())
    }

    fn line(&self) -> u64 {
        self.progress.line.get()
    }

    fn check<T, E: de::Error>(&mut self, result: Result<T>) -> Result<T, E> {
        self.progress.value_bytes.set(0);
        result.map_err(|refusal| {
            self.refusal = Some(refusal);
            E::custom("refused")
        })
    }

    fn refuse<T, E: de::Error>(&mut self, cause: String) -> Result<T, E> {
        self.check(Err(Error::at(self.line(), cause)))
    }

    fn string(&mut self, text: &str, selected: bool) -> Result<Found> {
        let text = text.trim();
        self.collector.note_content();
        if self.path.ends_with(".expires_at") && !text.is_empty() {
            self.expiry = Some(text.to_owned());
        }
        // Skip the holder and reason in `xdpctl set list` output: free text may quote an address.
        if self.field.is_none() && matches!(&*self.path, ".entries.holder" | ".entries.reason") {
            return Ok(Found::Nothing);
        }
        let (line, is_wanted) = (self.line(), selected || self.field.is_none());
        match Block::parse(text) {
            Ok(_) if !is_wanted => self.saw_unselected_address = true,
            Ok(block) => {
                self.collector.add(line, block)?;
                self.non_addresses.record_address(&self.path, self.collector)?;
                return Ok(if text.contains(['/', '-']) { Found::Network } else { Found::Host });
            }
            Err(_) if !is_wanted || text.is_empty() => {}
            Err(flaw) if selected || address::has_address_shape(text) => {
                self.collector.reject(line, || flaw.explain(text))?;
            }
            Err(_) if text.parse::<u8>().is_ok() => return Ok(Found::SmallNumber),
            Err(flaw) => {
                self.non_addresses.record_other(&self.path, (line, text, flaw), self.collector)?;
            }
        }
        Ok(Found::Nothing)
    }

    /// If the current key looks like an address, adds it as an entry and returns true.
    fn key(&mut self, parent: usize) -> Result<bool> {
        // `among` ends in a dot, so the keys get a path that no value has.
        let (among, key) = self.path.split_at(parent + 1);
        let line = self.progress.line.get();
        if address::has_address_shape(key) {
            self.collector.add_text(line, key)?;
            return self.non_addresses.record_address(among, self.collector).map(|()| true);
        }
        if address::is_mangled(key) {
            self.non_addresses.record_other(among, (line, key, Flaw::Address), self.collector)?;
        }
        Ok(false)
    }

    fn is_at_field(&self) -> bool {
        let before = self.field.and_then(|field| self.path.strip_suffix(field));
        before.is_some_and(|before| before.ends_with('.'))
    }
}

/// Appends an object's key to the path.
struct Key<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<(), E> {
        self.0.push('.');
        self.0.push_str(&key[..key.floor_char_boundary(MAX_KEY_BYTES)]);
        Ok(())
    }
}

struct Value<'w, 'a, 'out> {
    walker: &'w mut Walker<'a, 'out>,
    context: Context,
}

impl Value<'_, '_, '_> {
    fn inner_context<E: de::Error>(&mut self) -> Result<Context, E> {
        if self.context.depth == MAX_DEPTH {
            let cause = format!("the JSON nests deeper than the limit of {MAX_DEPTH}");
            return self.walker.refuse(cause);
        }
        self.walker.check(Ok(Context { depth: self.context.depth + 1, ..self.context }))
    }

    fn scalar<E: de::Error>(self, value: impl fmt::Display, found: Found) -> Result<Found, E> {
        let mut result = Ok(());
        self.walker.collector.note_content();
        if self.context.selected {
            let cause = || format!("{value} is not a string with an address");
            result = self.walker.collector.reject(self.walker.line(), cause);
        }
        self.walker.check(result.map(|()| found))
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_, '_, '_> {
    type Value = Found;

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<Found, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Value<'_, '_, '_> {
    type Value = Found;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Found, E> {
        self.walker.collector.note_content();
        self.walker.check(Ok(Found::Nothing))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Found, E> {
        self.scalar(value, Found::Nothing)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Found, E> {
        self.scalar(value, if value <= 128 { Found::SmallNumber } else { Found::Nothing })
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Found, E> {
        self.scalar(value, Found::Nothing)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Found, E> {
        self.scalar(value, Found::Nothing)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Found, E> {
        let result = self.walker.string(text, self.context.selected);
        self.walker.check(result)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut array: A) -> Result<Found, A::Error> {
        let context = Context { in_record: true, ..self.inner_context()? };
        let mut found = Found::Nothing;
        while let Some(element) = array.next_element_seed(Value { walker: self.walker, context })? {
            if element.has_entries() {
                found = Found::InArray;
            }
        }
        Ok(found)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Found, A::Error> {
        let inner = self.inner_context()?;
        let walker = self.walker;
        if inner.depth > 1 {
            walker.collector.note_content();
        }
        let parent = walker.path.len();
        let mut address_member: Option<(String, Found)> = None;
        let (mut has_length, mut has_address_keys) = (false, false);
        let (position, mut expiry, mut is_record) = (walker.collector.position(), None, false);
        while object.next_key_seed(Key(&mut walker.path))?.is_some() {
            if walker.path == ".nftables" {
                let cause = "nftables JSON splits its prefixes: list the set without -j";
                return walker.refuse(cause.into());
            }
            let is_entry = if walker.field.is_none() { walker.key(parent) } else { Ok(false) };
            let is_entry = walker.check(is_entry)?;
            has_address_keys |= is_entry;
            walker.expiry = None;
            let context = Context { selected: walker.is_at_field(), ..inner };
            let found = object.next_value_seed(Value { walker, context })?;
            let key = &walker.path[parent + 1..];
            expiry = walker.expiry.take().filter(|_| key == "expires_at").or(expiry);
            is_record |= found.is_entry();
            has_length |= found == Found::SmallNumber && LENGTH_KEYS.contains(&key);
            if walker.field.is_none() && found.has_entries() {
                let conflicting =
                    address_member.as_ref().filter(|(_, held)| held.conflicts(found, inner));
                if let Some((other, _)) = conflicting {
                    return walker.refuse(ambiguous(&quote(other), &quote(key)));
                } else if is_entry {
                    return walker.refuse(ambiguous("a key", "its value"));
                }
                address_member = Some((key.to_owned(), found));
            }
            walker.path.truncate(parent);
        }
        if let Some(time) = expiry.filter(|_| is_record) {
            let result = walker.collector.expire_from(position, walker.line(), &time);
            walker.check(result)?;
        }
        match address_member {
            Some((key, Found::Host)) if has_length => walker.refuse(format!(
                "the address in {} has its prefix length in another field: join them as \
                 address/length, or take the address alone with {JSON_FIELD}",
                quote(&key)
            )),
            Some((_, Found::InArray)) => Ok(Found::InArray),
            Some(_) => Ok(Found::InObject),
            None => Ok(if has_address_keys { Found::InArray } else { Found::Nothing }),
        }
    }
}

fn ambiguous(first: &str, second: &str) -> String {
    format!("one object holds addresses in both {first} and {second}: pick one with {JSON_FIELD}")
}
