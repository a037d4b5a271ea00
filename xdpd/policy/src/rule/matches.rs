//! One condition of a rule: a match field such as `dport`, and the values it may and may not have.

use derive_more::Display;
use serde::de::DeserializeSeed;
use serde::{Deserializer, Serialize, Serializer};
use xdpd_abi::fields::{FIRST_FRAGMENT, Field, ICMPV6_TYPES, LATER_FRAGMENT, Syntax};
use xdpd_abi::inspection::State;
use xdpd_lists::{Family, Prefix};

use super::criteria::{Criterion, Group};
use crate::error::quoted;
use crate::text::OneOrMore;
use crate::values::prefixes::{aggregated, without};
use crate::{AddressMatch, EtherType, FragmentKind, IcmpName, Mac, Payload, Proto, Span, TcpFlags};

/// The values that `llc` matches. An 802.3 frame has its length in place of the EtherType.
const LLC: (u32, u32) = (0, 0x05FF);
/// The most `!` prefixes to subtract from a match's prefixes. Each may leave up to 128 pieces.
const MAX_HOLES: usize = 64;

/// One value of a match as the user wrote it, such as `80-89`, `tcp` or `!@bad`.
#[derive(Clone, Debug, PartialEq, Display)]
pub enum MatchValue {
    Number(Span),
    Fragment(FragmentKind),
    Protocol(Proto),
    EtherType(EtherType),
    #[display("llc")]
    Llc,
    TcpFlags(TcpFlags),
    Address(AddressMatch),
    Mac(Mac),
    IcmpName(IcmpName),
    Payload(Payload),
    #[display("{}", _0.word())]
    State(State),
    Boolean(bool),
    #[display("!{_0}")]
    Not(Box<MatchValue>),
}

impl MatchValue {
    fn parse(syntax: Syntax, text: &str) -> Result<Self, String> {
        match text.strip_prefix('!').filter(|_| syntax != Syntax::TcpFlags).map(str::trim) {
            Some("") => Err("! needs a value after it, as in \"!22\"".into()),
            Some(rest) if rest.starts_with(['!', '=']) => {
                Err(format!("{} starts with more than !; write it like \"!22\"", quoted(text)))
            }
            Some(rest) => Self::parse_plain(syntax, rest).map(|value| Self::Not(value.into())),
            None => Self::parse_plain(syntax, text),
        }
    }

    fn parse_plain(syntax: Syntax, text: &str) -> Result<Self, String> {
        let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic());
        Ok(match syntax {
            Syntax::Number(max) => Self::Number(Span::parse(text, max)?),
            Syntax::Fragment => Self::Fragment(text.parse()?),
            Syntax::Protocol => Self::Protocol(text.parse()?),
            Syntax::EtherType if text.eq_ignore_ascii_case("llc") => Self::Llc,
            Syntax::EtherType => Self::EtherType(text.parse().map_err(|cause| cause + ", llc")?),
            Syntax::TcpFlags => Self::TcpFlags(text.parse()?),
            Syntax::Address => Self::Address(text.parse()?),
            Syntax::Mac => Self::Mac(text.parse()?),
            Syntax::IcmpType if is_word => Self::IcmpName(text.parse()?),
            Syntax::IcmpType => Self::Number(Span::parse(text, u8::MAX.into())?),
            Syntax::Payload => Self::Payload(text.parse()?),
            Syntax::State => Self::State(state(text)?),
            Syntax::Boolean => Self::Boolean(
                text.parse().map_err(|_| format!("{} is neither true nor false", quoted(text)))?,
            ),
        })
    }

    fn parse_list(syntax: Syntax, text: &str) -> Result<Vec<Self>, String> {
        let parts = text.split(|c| c == ',' && !syntax.joins_with_commas());
        parts.map(|part| Self::parse(syntax, part.trim())).collect()
    }

    /// The value without its `!`.
    pub fn plain(&self) -> &Self {
        if let Self::Not(value) = self { value } else { self }
    }
}

fn state(text: &str) -> Result<State, String> {
    State::ALL.into_iter().find(|state| state.word().eq_ignore_ascii_case(text)).ok_or_else(|| {
        format!("{} is not a state; use established, related, listening or none", quoted(text))
    })
}

/// The numbers, addresses or payloads that a match's plain values, or its `!` values, stand for.
#[derive(Default)]
struct Expanded {
    numbers: Vec<(u32, u32)>,
    addresses: Group,
    payloads: Vec<Payload>,
}

impl Expanded {
    fn of<'a>(syntax: Syntax, values: impl Iterator<Item = &'a MatchValue>) -> Self {
        let Self { mut numbers, addresses: Group { mut prefixes, mut sets }, mut payloads } =
            Self::default();
        for value in values {
            match value {
                &MatchValue::Number(Span { first, last }) => {
                    numbers.push((first, last));
                    let in_icmpv6 = (first + ICMPV6_TYPES, last + ICMPV6_TYPES);
                    numbers.extend((syntax == Syntax::IcmpType).then_some(in_icmpv6));
                }
                MatchValue::Fragment(kind) => numbers.push(match kind {
                    FragmentKind::None => (0, 0),
                    FragmentKind::Any => (FIRST_FRAGMENT, LATER_FRAGMENT),
                    FragmentKind::First => (FIRST_FRAGMENT, FIRST_FRAGMENT),
                    FragmentKind::Later => (LATER_FRAGMENT, LATER_FRAGMENT),
                }),
                &MatchValue::Protocol(Proto(number))
                | &MatchValue::EtherType(EtherType(number)) => {
                    numbers.push((number, number));
                }
                MatchValue::Llc => numbers.push(LLC),
                MatchValue::TcpFlags(way) => {
                    let accepted = (0..=u8::MAX).filter(|&flags| way.accepts(flags));
                    numbers.extend(accepted.map(|flags| (flags.into(), flags.into())));
                }
                MatchValue::IcmpName(name) => numbers.extend(name.keys().map(|key| (key, key))),
                &MatchValue::State(state) => numbers.push((state as u32, state as u32)),
                &MatchValue::Boolean(value) => numbers.push((value.into(), value.into())),
                MatchValue::Address(AddressMatch::Block(block)) => {
                    prefixes.extend(block.prefixes())
                }
                MatchValue::Address(AddressMatch::Set(name)) => sets.push(name.clone()),
                MatchValue::Mac(mac) => prefixes.push(mac.as_prefix()),
                MatchValue::Payload(payload) => payloads.push(payload.clone()),
                MatchValue::Not(_) => {}
            }
        }
        Self { numbers, addresses: Group { prefixes: aggregated(prefixes), sets }, payloads }
    }
}

fn criterion(syntax: Syntax, values: &[MatchValue]) -> Criterion {
    let negated = values.iter().filter(|value| matches!(value, MatchValue::Not(_)));
    let mut any = Expanded::of(syntax, values.iter());
    let except = Expanded::of(syntax, negated.map(MatchValue::plain));
    let all_numbers = match syntax {
        Syntax::Number(max) => (0, max),
        Syntax::Fragment => (0, LATER_FRAGMENT),
        Syntax::Protocol | Syntax::TcpFlags => (0, u8::MAX.into()),
        Syntax::EtherType => (0, u16::MAX.into()),
        Syntax::IcmpType => (0, 2 * ICMPV6_TYPES - 1),
        Syntax::State => (State::Unknown as u32, State::Listening as u32),
        Syntax::Boolean => (0, 1),
        Syntax::Payload => return Criterion::Payloads(any.payloads, except.payloads),
        Syntax::Address | Syntax::Mac => return addresses(syntax, any.addresses, except.addresses),
    };
    if any.numbers.is_empty() {
        any.numbers.push(all_numbers);
    }
    Criterion::numbers_except(any.numbers, except.numbers)
}

fn addresses(syntax: Syntax, mut any: Group, mut except: Group) -> Criterion {
    let is_mac = syntax == Syntax::Mac;
    if any.is_empty() {
        any = Group::everything();
        any.prefixes.retain(|prefix: &Prefix| !is_mac || prefix.family() == Family::V6);
    }
    if !except.prefixes.is_empty() && (is_mac || except.prefixes.len() <= MAX_HOLES) {
        any.prefixes = without(&any.prefixes, &except.prefixes);
        // If the match names sets, keep the `!` prefixes: a set may contain those addresses too.
        except.prefixes.retain(|_| !any.sets.is_empty());
    }
    Criterion::Addresses(any, except)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    field: Field,
    values: Vec<MatchValue>,
    criterion: Criterion,
}

impl Match {
    /// Returns `None` if `texts` is empty, which is how the API leaves a field out.
    pub fn parse(field: Field, texts: &[impl AsRef<str>]) -> Result<Option<Self>, String> {
        let mut values = Vec::new();
        for text in texts {
            values.extend(MatchValue::parse_list(field.syntax(), text.as_ref())?);
        }
        Ok((!values.is_empty()).then(|| Self::new(field, values)))
    }

    fn new(field: Field, values: Vec<MatchValue>) -> Self {
        Self { field, criterion: criterion(field.syntax(), &values), values }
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

    /// Estimates how much work the match is to compile.
    pub fn size(&self) -> usize {
        match &self.criterion {
            Criterion::Addresses(any, _) => any.prefixes.len().max(self.values.len()),
            _ => self.values.len(),
        }
    }

    pub fn texts(&self) -> Vec<String> {
        self.values.iter().map(ToString::to_string).collect()
    }

    /// Deserialises the value of a match field's key in a rule, such as `dport = [80, 443]`.
    pub(crate) fn read<'de, D: Deserializer<'de>>(
        field: Field,
        input: D,
    ) -> Result<Self, D::Error> {
        let parse = &|text: &str| MatchValue::parse_list(field.syntax(), text);
        let takes_booleans = matches!(field.syntax(), Syntax::Fragment | Syntax::Boolean);
        Ok(Self::new(field, OneOrMore { parse, takes_booleans }.deserialize(input)?))
    }
}

/// Writes the match as the value of its key in a rule.
impl Serialize for Match {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.values[..] {
            [MatchValue::Fragment(FragmentKind::Any)] => true.serialize(out),
            [MatchValue::Fragment(FragmentKind::None)] => false.serialize(out),
            [MatchValue::Boolean(value)] => value.serialize(out),
            [one] => out.collect_str(one),
            _ => self.texts().serialize(out),
        }
    }
}
