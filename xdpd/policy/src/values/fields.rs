//! The values that a rule's match fields take.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use derive_more::Display;
use itertools::Itertools;
use xdpd_lists::{Block, Family, Prefix};

use crate::Name;
use crate::error::quoted;
use crate::text::{keywords, text_value};

fn number(text: &str) -> Option<u32> {
    let (digits, radix) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None => (text, 10),
    };
    u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}

/// An inclusive range of numbers, which may be a single one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub first: u32,
    pub last: u32,
}

impl Span {
    pub fn parse(text: &str, max: u32) -> Result<Self, String> {
        let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
        match (number(first.trim()), number(last.trim())) {
            (Some(first), Some(last)) if first <= last && last <= max => Ok(Self { first, last }),
            (Some(first), Some(last)) if last < first && first <= max => {
                Err(format!("the range {} is reversed; write {last}-{first}", quoted(text)))
            }
            _ => Err(format!(
                "{} is not a number from 0 to {max}, or a range like 10-20",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first == self.last {
            true => write!(f, "{}", self.first),
            false => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

/// A [`Span`] of numbers up to `MAX`, for a setting outside a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
pub struct UpTo<const MAX: u32>(Span);

impl<const MAX: u32> UpTo<MAX> {
    pub(crate) fn single(number: u32) -> Self {
        Self(Span { first: number, last: number })
    }

    pub fn range(self) -> RangeInclusive<u32> {
        self.0.first..=self.0.last
    }
}

impl<const MAX: u32> FromStr for UpTo<MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Span::parse(text, MAX).map(Self)
    }
}

text_value!(UpTo<MAX>, const MAX: u32);

/// Defines a number that may also go by a name.
macro_rules! named_number {
    ($name:ident, $what:literal, $range:expr, $format:literal, $names:expr) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub u32);

        impl $name {
            const NAMES: &[(&str, u32)] = $names;
        }
        impl FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                let named = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
                let value = named.map(|&(_, value)| value).or_else(|| number(text));
                value.filter(|value| $range.contains(value)).map(Self).ok_or_else(|| {
                    format!(
                        concat!("{} is not {}; use ", $format, " to ", $format, ", or one of {}"),
                        quoted(text),
                        $what,
                        $range.start(),
                        $range.end(),
                        Self::NAMES.iter().map(|(name, _)| name).join(", ")
                    )
                })
            }
        }
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match Self::NAMES.iter().find(|&&(_, value)| value == self.0) {
                    Some((name, _)) => f.write_str(name),
                    None => write!(f, $format, self.0),
                }
            }
        }
    };
}

named_number!(
    Proto,
    "a protocol",
    (0..=255u32),
    "{}",
    &[
        ("icmp", 1),
        ("igmp", 2),
        ("ipip", 4),
        ("tcp", 6),
        ("udp", 17),
        ("dccp", 33),
        ("ipv6", 41),
        ("gre", 47),
        ("esp", 50),
        ("ah", 51),
        ("icmpv6", 58),
        ("icmp6", 58),
        ("ipv6-icmp", 58),
        ("ospf", 89),
        ("pim", 103),
        ("vrrp", 112),
        ("l2tp", 115),
        ("sctp", 132),
        ("udplite", 136),
    ]
);

impl Proto {
    pub const ICMP: Self = Self(1);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const ICMPV6: Self = Self(58);
    pub const SCTP: Self = Self(132);
}

named_number!(
    EtherType,
    "an Ethernet type",
    (0x0600..=0xFFFFu32),
    "{:#06x}",
    &[
        ("ipv4", 0x0800),
        ("ip", 0x0800),
        ("arp", 0x0806),
        ("ipv6", 0x86DD),
        ("ip6", 0x86DD),
        ("lacp", 0x8809),
        ("mpls", 0x8847),
        ("pppoe", 0x8864),
        ("lldp", 0x88CC),
    ]
);

keywords! {
    /// The values of the match field `fragment`.
    FragmentKind, "a kind of fragment": Any = "true", None = "false", First = "first", Later = "later"
}

/// Flags that must be set, and flags that must be clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TcpFlags {
    set: u8,
    clear: u8,
}

impl TcpFlags {
    const NAMES: [&str; 8] = ["fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr"];

    /// Matches packets that have these flags, and no other among FIN, SYN, RST and ACK.
    pub fn like(flags: u8) -> Self {
        Self { set: flags, clear: !flags & 0x17 }
    }

    /// The flags that must be set.
    pub fn least(self) -> u8 {
        self.set
    }

    /// Returns the names of the flags that are set.
    pub fn names_of(flags: u8) -> impl Iterator<Item = &'static str> {
        (0..).zip(Self::NAMES).filter(move |(bit, _)| flags >> bit & 1 != 0).map(|named| named.1)
    }

    pub fn accepts(self, flags: u8) -> bool {
        flags & (self.set | self.clear) == self.set
    }
}

impl FromStr for TcpFlags {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut flags = Self { set: 0, clear: 0 };
        for word in text.split(',').map(str::trim) {
            let (name, side) = match word.strip_prefix('!') {
                Some(name) => (name.trim(), &mut flags.clear),
                None => (word, &mut flags.set),
            };
            let bit = Self::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name));
            let bit = bit.ok_or_else(|| {
                let known = Self::NAMES.join(", ");
                format!("{} is not a TCP flag; use {known}, with ! for clear", quoted(word))
            })?;
            *side |= 1 << bit;
        }
        if flags.set & flags.clear != 0 {
            return Err(format!("{} wants a flag both set and clear", quoted(text)));
        }
        Ok(flags)
    }
}

impl fmt::Display for TcpFlags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = |bits, sign: &'static str| {
            Self::names_of(bits).map(move |name| format!("{sign}{name}"))
        };
        f.write_str(&words(self.set, "").chain(words(self.clear, "!")).join(","))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display)]
#[display("{:02x}", _0.iter().format(":"))]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Returns the address as an IPv6 /48, so that the tries for prefixes can hold it.
    pub fn as_prefix(self) -> Prefix {
        let mut bytes = [0; 16];
        bytes[..6].copy_from_slice(&self.0);
        Prefix::from_bits(Family::V6, u128::from_be_bytes(bytes), 48)
    }
}

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let byte = |part: &str| {
            u8::from_str_radix(part, 16).ok().filter(|_| part.len() <= 2 && !part.starts_with('+'))
        };
        let bytes: Option<Vec<u8>> = text.split([':', '-']).map(byte).collect();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or_else(|| {
            format!("{} is not a MAC address; write it like 02:00:5e:10:00:01", quoted(text))
        })
    }
}

text_value!(Mac);

/// An address, prefix or range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, derive_more::FromStr)]
pub struct Addresses(pub Block);

text_value!(Addresses);

/// A value of the match fields `src` and `dst`.
#[derive(Clone, Debug, Display)]
pub enum AddressMatch {
    Block(Block),
    #[display("@{_0}")]
    Set(Name),
}

impl AddressMatch {
    pub fn set(&self) -> Option<&Name> {
        if let Self::Set(name) = self { Some(name) } else { None }
    }
}

impl PartialEq for AddressMatch {
    /// Compares the addresses covered, so `192.0.2.7/24` equals `192.0.2.0/24`.
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Block(this), Self::Block(other)) => this.prefixes().eq(other.prefixes()),
            (Self::Set(this), Self::Set(other)) => this == other,
            _ => false,
        }
    }
}

impl FromStr for AddressMatch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix('@') {
            Some(name) => name.parse().map(Self::Set),
            None => text.parse().map(Self::Block).map_err(|cause: String| {
                let looks_like_name = text.parse::<Name>().is_ok() && !text.contains('.');
                if looks_like_name { format!("{cause}; for a set, write @{text}") } else { cause }
            }),
        }
    }
}

text_value!(AddressMatch);
