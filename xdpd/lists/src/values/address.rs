//! Parses single addresses, and recognises text that was probably meant as an address.

use std::net::{IpAddr, Ipv6Addr};

use crate::error::BAD_BYTE;
use crate::{Family, Prefix};

/// Parses one to three leading digits, and returns the number and the rest. It reads four bytes at
/// once, because a branch on the number of digits would be mispredicted for most addresses.
#[inline]
fn leading_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let window = match bytes.first_chunk() {
        Some(&window) => window,
        None => std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)),
    };
    // A digit becomes its value; anything else is above 9, so adding 0x76 reaches the top bit.
    let values = u32::from_le_bytes(window) ^ 0x3030_3030;
    let non_digits = (values | values.wrapping_add(0x7676_7676)) & 0x8080_8080;
    let count = non_digits.trailing_zeros() / 8;
    if !(1..=3).contains(&count) {
        return None;
    }
    let [_, hundreds, tens, ones] = (values << (32 - 8 * count)).to_le_bytes().map(u32::from);
    Some((hundreds * 100 + tens * 10 + ones, &bytes[count as usize..]))
}

/// Parses a leading `a.b.c.d`. Unlike the standard parser, it reads zero-padded octets, as decimal.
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

/// The fast path: parses `a.b.c.d` or `a.b.c.d/n` without host bits, and also returns the rest.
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

/// Parses text that is exactly one address, as a /32 or /128.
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

/// Whether `text` is a wildcard like `192.0.2.*`, or `192.0.2.` as in hosts.deny.
pub(crate) fn is_wildcard(text: &str) -> bool {
    let stem = text.trim_end_matches(['.', '*']);
    let is_octet = |part: &str| is_number(part) && part.parse::<u8>().is_ok();
    stem.split('.').all(is_octet) && (text.contains(".*") || stem != text && stem.contains('.'))
}

/// Whether anything inside `text` has the shape of an address.
pub(crate) fn mentions_address(text: &str) -> bool {
    let quads = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let groups = text.split(|c: char| !c.is_ascii_hexdigit() && c != ':');
    quads.chain(groups).any(|run| run.len() > 2 && has_address_shape(run.trim_matches('.')))
}

/// Whether a word where an address belongs may be a mistyped address: `192.0.2`, `l92.0.2.1`.
pub(crate) fn may_be_typo(word: &str) -> bool {
    let marks = word.matches(['.', ':']).count();
    let starts_with_digit = word.starts_with(|c: char| c.is_ascii_digit());
    word.contains("::")
        || (marks >= 1 && starts_with_digit)
        || (marks >= 2 && word.contains(|c: char| c.is_ascii_digit()))
}

/// Whether free text is a broken address, like `192.0.2.3203.0.113.9` or `2001:db8:1`. This is
/// stricter than [`may_be_typo`]: dates, times, host names and URLs do not pass.
pub(crate) fn is_mangled(text: &str) -> bool {
    let letters = text.chars().filter(|c| c.is_alphabetic() && !c.is_ascii_hexdigit()).count();
    let is_wordy = letters > 2 && (text.len() > 18 || !text.starts_with(char::is_numeric));
    let has_two_numbers = text.split('.').filter(|group| is_number(group)).count() >= 2;
    let is_hex = text.bytes().all(|byte| byte.is_ascii_hexdigit() || b":/".contains(&byte));
    let has_long_group = text.split(':').any(|group| group.len() > 2);
    !is_wordy
        && (text.contains("::")
            || (has_two_numbers && text.matches('.').count() >= 2)
            || (is_hex && has_long_group && text.matches(':').count() >= 2))
}

/// Whether a [`BAD_BYTE`] (`?` here) may be part of an entry, as in `192.0.2.1?`, `::1 ? ::9` or
/// `192.0.2.1 ?9`. The byte could have been the dash of a range, so the entry cannot be read.
pub(crate) fn has_bad_byte_in_entry(text: &str) -> bool {
    let is_gap = |c: char| matches!(c, ' ' | '\t' | '/' | '-' | BAD_BYTE);
    let ends_word = |c: char| !c.is_alphanumeric() && !".:/-".contains(c);
    let is_address = |word: &str| {
        let unlabelled = word.split_once(':').map_or(word, |(_, rest)| rest);
        [word, unlabelled].iter().any(|word| has_address_shape(word.trim_matches('.')))
    };
    let first_word = |text| str::split(text, ends_word).next().unwrap_or("");
    let last_word = |text| str::rsplit(text, ends_word).next().unwrap_or("");
    let mut rest = text;
    while let Some((before, after)) = rest.split_once(BAD_BYTE) {
        rest = after.trim_start_matches(is_gap);
        let next = first_word(rest);
        // After a tab comes a column of its own, such as a price, or a dash for "unknown".
        let continues =
            is_address(next) || (is_number(next) || rest.is_empty()) && !before.ends_with('\t');
        if is_address(last_word(before))
            || has_address_shape(first_word(after.trim_start_matches(BAD_BYTE)))
            || continues && is_address(last_word(before.trim_end_matches(is_gap)))
        {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_ends_at_any_byte_that_is_not_a_digit() {
        for number in 0..1000 {
            for digits in [format!("{number}"), format!("{number:03}")] {
                assert_eq!(leading_number(digits.as_bytes()), Some((number, &[][..])));
                for end in (0..=255u8).filter(|byte| !byte.is_ascii_digit()) {
                    let bytes = [digits.as_bytes(), &[end, b'7']].concat();
                    assert_eq!(leading_number(&bytes), Some((number, &[end, b'7'][..])));
                }
            }
        }
        assert_eq!([&b""[..], b".1", b"0001"].map(leading_number), [None; 3]);
    }
}
