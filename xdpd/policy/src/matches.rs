//! One condition of a rule: a field, and the values of which it must have one.

use std::fmt;

use serde::de::DeserializeSeed;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xdpd_abi::fields::{Field, Syntax};

use crate::criteria::{Criterion, aggregated};
use crate::error::quoted;
use crate::text::OneOrMore;
use crate::values::{AddressMatch, EtherType, Mac, Proto, Span, TcpFlags};

/// A value as it was written, in its field's [`Syntax`].
#[derive(Clone, Debug, PartialEq)]
pub enum MatchValue {
    Number(Span),
    Boolean(bool),
    Protocol(Proto),
    EtherType(EtherType),
    TcpFlags(TcpFlags),
    Address(AddressMatch),
    Mac(Mac),
}

impl MatchValue {
    fn parse(syntax: Syntax, text: &str) -> Result<Self, String> {
        Ok(match syntax {
            Syntax::Number(max) => Self::Number(Span::parse(text, max)?),
            Syntax::Boolean => Self::Boolean(
                text.parse().map_err(|_| format!("{} is neither true nor false", quoted(text)))?,
            ),
            Syntax::Protocol => Self::Protocol(text.parse()?),
            Syntax::EtherType => Self::EtherType(text.parse()?),
            Syntax::TcpFlags => Self::TcpFlags(text.parse()?),
            Syntax::Address => Self::Address(text.parse()?),
            Syntax::Mac => Self::Mac(text.parse()?),
        })
    }

    /// Commas part values, except among TCP flags, where they join them.
    fn parse_list(syntax: Syntax, text: &str) -> Result<Vec<Self>, String> {
        let parts = text.split(|c| c == ',' && syntax != Syntax::TcpFlags);
        parts.map(|part| Self::parse(syntax, part.trim())).collect()
    }
}

impl fmt::Display for MatchValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(it) => it.fmt(f),
            Self::Boolean(it) => it.fmt(f),
            Self::Protocol(it) => it.fmt(f),
            Self::EtherType(it) => it.fmt(f),
            Self::TcpFlags(it) => it.fmt(f),
            Self::Address(it) => it.fmt(f),
            Self::Mac(it) => it.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    field: Field,
    values: Vec<MatchValue>,
    criterion: Criterion,
}

impl Match {
    /// `None` without any text, which is how the API leaves a field out.
    pub fn parse(field: Field, texts: &[impl AsRef<str>]) -> Result<Option<Self>, String> {
        let mut values = Vec::new();
        for text in texts {
            values.extend(MatchValue::parse_list(field.syntax(), text.as_ref())?);
        }
        Ok((!values.is_empty()).then(|| Self::new(field, values)))
    }

    fn new(field: Field, values: Vec<MatchValue>) -> Self {
        let (mut numbers, mut prefixes, mut sets) = (Vec::new(), Vec::new(), Vec::new());
        for value in &values {
            match value {
                MatchValue::Number(span) => numbers.push((span.first, span.last)),
                &MatchValue::Boolean(it) => numbers.push((it.into(), it.into())),
                &MatchValue::Protocol(Proto(it)) | &MatchValue::EtherType(EtherType(it)) => {
                    numbers.push((it, it));
                }
                MatchValue::TcpFlags(way) => {
                    let accepted = (0..=u8::MAX).filter(|&flags| way.accepts(flags));
                    numbers.extend(accepted.map(|flags| (flags.into(), flags.into())));
                }
                MatchValue::Address(AddressMatch::Block(block)) => {
                    prefixes.extend(block.prefixes())
                }
                MatchValue::Address(AddressMatch::Set(name)) => sets.push(name.clone()),
                MatchValue::Mac(mac) => prefixes.push(mac.as_prefix()),
            }
        }
        let criterion = match numbers.is_empty() {
            true => Criterion::Addresses { prefixes: aggregated(prefixes), sets },
            false => Criterion::numbers(numbers),
        };
        Self { field, values, criterion }
    }

    pub fn field(&self) -> Field {
        self.field
    }

    pub fn values(&self) -> &[MatchValue] {
        &self.values
    }

    pub fn criterion(&self) -> &Criterion {
        &self.criterion
    }

    pub fn texts(&self) -> Vec<String> {
        self.values.iter().map(ToString::to_string).collect()
    }

    /// Reads the value of a field's key in a rule.
    pub(crate) fn read<'de, D: Deserializer<'de>>(
        field: Field,
        input: D,
    ) -> Result<Self, D::Error> {
        let values = match field.syntax() {
            Syntax::Boolean => vec![MatchValue::Boolean(bool::deserialize(input)?)],
            syntax => OneOrMore(&|text| MatchValue::parse_list(syntax, text)).deserialize(input)?,
        };
        Ok(Self::new(field, values))
    }
}

/// As the value of its key.
impl Serialize for Match {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.values[..] {
            [MatchValue::Boolean(it)] => it.serialize(out),
            [one] => out.collect_str(one),
            _ => self.texts().serialize(out),
        }
    }
}
