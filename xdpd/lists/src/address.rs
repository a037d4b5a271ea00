//! Single addresses, and text that was probably meant as one.

use std::net::{IpAddr, Ipv6Addr};

use crate::{Family, Prefix};

/// Takes one to three decimal digits off the front.
#[inline]
fn leading_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let digit = |byte: &u8| u32::from(byte - b'0');
    match bytes {
        [a @ b'0'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9', rest @ ..] => {
            Some((digit(a) * 100 + digit(b) * 10 + digit(c), rest))
        }
        [a @ b'0'..=b'9', b @ b'0'..=b'9', rest @ ..] => Some((digit(a) * 10 + digit(b), rest)),
        [a @ b'0'..=b'9', rest @ ..] => Some((digit(a), rest)),
        _ => None,
    }
}

/// Unlike the standard parser, this reads zero-padded octets, as decimal.
#[inline]
fn leading_quad(mut bytes: &[u8]) -> Option<(u32, &[u8])> {
    let mut address = 0;
    for position in 0..4 {
        if position > 0 {
            bytes = bytes.strip_prefix(b".")?;
        }
        let (octet, rest) = leading_number(bytes).filter(|&(octet, _)| octet <= 255)?;
        address = address << 8 | octet;
        bytes = rest;
    }
    Some((address, bytes))
}

/// The fast path: `a.b.c.d` or `a.b.c.d/n` without host bits, and what follows it.
#[inline]
pub(crate) fn leading_v4_prefix(bytes: &[u8]) -> Option<(Prefix, &[u8])> {
    let (address, rest) = leading_quad(bytes)?;
    let (length, rest) = match rest {
        [b'/', rest @ ..] => leading_number(rest)?,
        _ => (32, rest),
    };
    (length <= 32 && address.trailing_zeros() >= 32 - length)
        .then(|| (Prefix::from_bits(Family::V4, u128::from(address) << 96, length as u8), rest))
}

/// An address alone, as a full-length prefix.
pub(crate) fn parse(text: &str) -> Option<Prefix> {
    let address = match leading_quad(text.as_bytes()) {
        Some((bits, [])) => IpAddr::V4(bits.into()),
        Some(_) => return None,
        None if text.contains(':') => text.parse::<Ipv6Addr>().ok()?.into(),
        None => return None,
    };
    Some(address.into())
}

/// The prefix length that an IPv4 netmask stands for.
pub(crate) fn netmask_length(mask: Prefix) -> Option<u8> {
    let ones = mask.bits().leading_ones();
    (mask.family() == Family::V4 && ones == mask.bits().count_ones()).then_some(ones as u8)
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `text` has the shape of an address, prefix or range, valid or not. Dates, times, MAC
/// addresses and host names do not.
pub(crate) fn has_address_shape(text: &str) -> bool {
    if !text.bytes().all(|byte| byte.is_ascii_hexdigit() || b".:/-".contains(&byte)) {
        return false;
    }
    let head = text.split(['/', '-']).next().unwrap_or(text);
    let host = head.split(':').next().unwrap_or(head);
    let is_quad = host.split('.').count() == 4 && host.split('.').all(is_number);
    is_quad || head.contains("::") || head.split(':').count() == 8
}

/// Whether anything inside `text` has the shape of an address.
pub(crate) fn mentions_address(text: &str) -> bool {
    let quads = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let groups = text.split(|c: char| !c.is_ascii_hexdigit() && c != ':');
    quads.chain(groups).any(|run| run.len() > 2 && has_address_shape(run.trim_matches('.')))
}

/// A looser test, for a word that stands where an address belongs: `192.0.2`, `l92.0.2.1`.
pub(crate) fn may_be_typo(word: &str) -> bool {
    let marks = word.matches(['.', ':']).count();
    let starts_with_digit = word.starts_with(|c: char| c.is_ascii_digit());
    word.contains("::")
        || (marks >= 1 && starts_with_digit)
        || (marks >= 2 && word.contains(|c: char| c.is_ascii_digit()))
}
