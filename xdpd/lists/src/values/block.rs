//! One value as people type it: an address, a prefix or a range.

use std::fmt;
use std::str::FromStr;

use crate::error::{BAD_BYTE, NOT_UTF8, quote};
use crate::values::address;
use crate::{Family, Prefix};

/// Word processors turn a hyphen into any of these.
pub(crate) const DASHES: [char; 7] =
    ['-', '\u{2010}', '\u{2011}', '\u{2012}', '\u{2013}', '\u{2014}', '\u{2212}'];

/// A run of consecutive addresses of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    first: Prefix,
    last: Prefix,
    cleared_host_bits: bool,
}

/// Why text is not a valid [`Block`]. Most flaws are never shown, so messages are built on demand.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flaw {
    Address,
    Length(Family),
    Netmask,
    RangeEnd,
    MixedFamilies,
    Reversed,
}

impl Block {
    /// The fewest prefixes that cover the block. A single IPv4-mapped address is converted to IPv4.
    pub fn prefixes(self) -> impl Iterator<Item = Prefix> {
        let all = Prefix::covering(self.first.family(), self.first.bits(), self.last.bits());
        all.map(Prefix::unmapped)
    }

    /// Whether this is a range of IPv4-mapped addresses. Such ranges stay IPv6, as in bogon lists.
    pub fn is_mapped_network(self) -> bool {
        self.first != self.last && Self::from(Prefix::mapped_v4()).contains(self)
    }

    /// Whether the text had bits set after the prefix length, like `192.0.2.7/24`.
    pub fn cleared_host_bits(self) -> bool {
        self.cleared_host_bits
    }

    pub(crate) fn parse(text: &str) -> Result<Self, Flaw> {
        if let Some(host) = address::parse(text) {
            return Ok(host.into());
        }
        let host = |text: &str| address::parse(text.trim());
        if let Some((first, last)) = text.split_once(DASHES) {
            let flaw = if first.contains('/') { Flaw::RangeEnd } else { Flaw::Address };
            return Self::range(host(first).ok_or(flaw)?, host(last).ok_or(Flaw::RangeEnd)?);
        }
        let (network, length) = text.split_once('/').ok_or(Flaw::Address)?;
        let network = host(network).ok_or(Flaw::Address)?;
        Ok(Self::network(network, parse_length(length.trim(), network.family())?))
    }

    pub(crate) fn range(first: Prefix, last: Prefix) -> Result<Self, Flaw> {
        if first.family() != last.family() {
            Err(Flaw::MixedFamilies)
        } else if first > last {
            Err(Flaw::Reversed)
        } else {
            // A range of mapped addresses becomes IPv4, except all of ::ffff:0:0/96, a bogon entry.
            let range = Self { first, last, cleared_host_bits: false };
            Ok(match range.is_mapped_network() && range != Prefix::mapped_v4().into() {
                true => Self { first: first.unmapped(), last: last.unmapped(), ..range },
                false => range,
            })
        }
    }

    pub(crate) fn network(host: Prefix, length: u8) -> Self {
        let prefix = host.widened(length);
        Self { cleared_host_bits: prefix.bits() != host.bits(), ..prefix.into() }
    }

    pub(crate) fn as_prefix(self) -> Option<Prefix> {
        self.prefixes().next().filter(|prefix| prefix.last_host() == self.last.unmapped())
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }
}

fn parse_length(text: &str, family: Family) -> Result<u8, Flaw> {
    if family == Family::V4 && text.contains('.') {
        return address::parse(text).and_then(address::netmask_length).ok_or(Flaw::Netmask);
    }
    let length = text.parse().ok().filter(|&length| length <= family.width());
    length.filter(|_| address::is_number(text)).ok_or(Flaw::Length(family))
}

impl Flaw {
    pub(crate) fn explain(self, text: &str) -> String {
        let cause = match self {
            _ if text.contains(BAD_BYTE) => NOT_UTF8,
            Self::Address => address_cause(text),
            Self::Length(Family::V4) => "has a bad prefix length: IPv4 takes 0 to 32",
            Self::Length(Family::V6) => "has a bad prefix length: IPv6 takes 0 to 128",
            Self::Netmask => "has a bad netmask: write ones then zeros, like 255.255.255.0",
            Self::RangeEnd => "is not a range: write two whole addresses, like 192.0.2.1-192.0.2.9",
            Self::MixedFamilies => "mixes IPv4 and IPv6: give both ends in one family",
            Self::Reversed => "is a reversed range: put the lower address first",
        };
        format!("{} {cause}", quote(text))
    }
}

fn address_cause(text: &str) -> &'static str {
    let is_address = |text: &str| address::parse(text.trim_matches(['[', ']'])).is_some();
    if text.rsplit_once(':').is_some_and(|(host, port)| {
        address::is_number(port) && is_address(host) && host.contains(['.', ']'])
    }) {
        "has a port: give the address alone"
    } else if text.split_once('%').is_some_and(|(host, _)| is_address(host)) {
        "has a zone: leave out the % and what follows"
    } else if text.contains(".*") || address::is_wildcard(text) && text.matches('.').count() < 4 {
        "has a wildcard: write a prefix, like 192.0.2.0/24"
    } else if text.contains('.') && text.starts_with(|c: char| c.is_ascii_digit()) {
        "is not an address: IPv4 takes four numbers from 0 to 255, like 192.0.2.1"
    } else {
        "is not an address, prefix or range: write it like 192.0.2.1, 2001:db8::/32 or \
         192.0.2.1-192.0.2.9"
    }
}

impl From<Prefix> for Block {
    fn from(prefix: Prefix) -> Self {
        let first = Prefix::from_bits(prefix.family(), prefix.bits(), u8::MAX);
        Self { first, last: prefix.last_host(), cleared_host_bits: false }
    }
}

impl FromStr for Block {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mut words = text.split_whitespace().map(address::parse);
        if let (Some(Some(host)), Some(Some(mask)), None) =
            (words.next(), words.next(), words.next())
            && let Some(block) = with_netmask_column(host, mask)
        {
            return Ok(block);
        }
        Self::parse(text).map_err(|flaw| flaw.explain(text))
    }
}

/// Reads `192.0.2.0 255.255.255.0` as a network and its mask: no unicast range ends in 255/8.
/// Returns `None` for a multicast or reserved `host`, since the pair could then be a range.
pub(crate) fn with_netmask_column(host: Prefix, mask: Prefix) -> Option<Block> {
    let length = address::netmask_length(mask).filter(|&length| length >= 8)?;
    let is_unicast = host.family() == Family::V4 && host.bits().leading_ones() < 3;
    is_unicast.then(|| Block::network(host, length))
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_prefix() {
            Some(prefix) => prefix.fmt(f),
            None => write!(f, "{}-{}", self.first, self.last),
        }
    }
}
