//! Parses the single values in a request. Each error starts with the key of the bad value.

use std::str::FromStr;

use itertools::Itertools;
use xdpd_lists::{Block, Prefix};
use xdpd_policy::error::{Result, bail, error, quoted};
use xdpd_policy::{Holder, Time};

pub fn parse<T: FromStr<Err = String>>(key: &str, text: &str) -> Result<T> {
    text.trim().parse().map_err(|cause| error!(Invalid, "{key}: {cause}"))
}

pub fn optional<T: FromStr<Err = String>>(key: &str, text: &Option<String>) -> Result<Option<T>> {
    text.as_deref().map(|text| parse(key, text)).transpose()
}

pub fn each<T: FromStr<Err = String>>(key: &str, texts: &[String]) -> Result<Vec<T>> {
    if texts.is_empty() {
        bail!(Invalid, "{key}: give at least one");
    }
    texts.iter().map(|text| parse(key, text)).collect()
}

pub fn expiry(ttl_seconds: i64) -> Result<Option<Time>> {
    match ttl_seconds {
        -1 | 0 => Ok(None),
        1.. => Ok(Some(Time::now().after_seconds(ttl_seconds))),
        _ => bail!(Invalid, "a TTL of {ttl_seconds} is in the past; use -1 for ever"),
    }
}

pub fn address(text: &str) -> Result<Prefix> {
    let prefix = parse::<Block>("address", text)?.prefixes().exactly_one().ok();
    prefix.filter(|prefix| prefix.length() == prefix.family().width()).ok_or_else(|| {
        error!(Invalid, "{} is more than one address; give a single one", quoted(text))
    })
}

/// Parses a field of a request, where an empty text means that it is left out.
pub fn given<T: FromStr<Err = String>>(key: &str, text: &str) -> Result<Option<T>> {
    (!text.trim().is_empty()).then(|| parse(key, text)).transpose()
}

/// Parses the holder of entries that are being added. The default is `operator`.
pub fn holder(text: &str) -> Result<Holder> {
    match given::<Holder>("holder", text)? {
        Some(holder) if holder.is_reserved() => {
            bail!(Invalid, "the holder {holder} is xdpd's own; choose another name")
        }
        holder => Ok(holder.unwrap_or_else(|| Holder::operator().clone())),
    }
}

pub fn holder_to_lift(text: &str) -> Result<Option<Holder>> {
    match given::<Holder>("holder", text)? {
        Some(holder) if holder.is_reserved() && !holder.is_a_limit() => bail!(
            Refused,
            "the entries of {holder} change only at their source; for the fleet's use --fleet, and to \
             spare an address here, list it in the set's exclude"
        ),
        holder => Ok(holder),
    }
}
