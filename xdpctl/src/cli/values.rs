//! Reads the values of flags.

use std::num::IntErrorKind;

use xdpd_proto::v1::Limit;

#[derive(clap::Args)]
pub struct Ttl {
    /// The time until expiry: 90s, 1h or bare seconds; -1 is for ever
    #[arg(long = "ttl", value_name = "DURATION", value_parser = ttl)]
    #[arg(default_value = "-1", allow_negative_numbers = true)]
    pub seconds: i64,
}

/// Parses `90s`, `1h` or bare seconds. Part of a second counts as a whole one.
pub fn seconds(text: &str) -> Result<u32, String> {
    let seconds = any_seconds(text).and_then(|seconds| u32::try_from(seconds).ok());
    let seconds = seconds.filter(|&count| count > 0);
    seconds.ok_or_else(|| "give a time from a second to a century, like 90s, 1h or 600".into())
}

fn any_seconds(text: &str) -> Option<u64> {
    match text.parse::<u64>() {
        Err(cause) if *cause.kind() == IntErrorKind::PosOverflow => Some(u64::MAX),
        number => number.ok().or_else(|| {
            let duration = humantime::parse_duration(text).ok()?;
            Some(duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into()))
        }),
    }
}

/// Parses a TTL. Both -1 and a time of over 136 years, like 9999999999, mean for ever.
pub fn ttl(text: &str) -> Result<i64, String> {
    if text == "-1" || any_seconds(text).is_some_and(|seconds| seconds > u32::MAX.into()) {
        return Ok(-1);
    }
    seconds(text).map(i64::from).map_err(|advice| format!("{advice}, or -1 for ever"))
}

pub fn mark(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
}

/// `RATE[,burst=N][,per=src][,prefix4=N][,prefix6=N][,ban=TIME][,over=challenge]`.
/// The daemon checks the values.
pub fn limit(text: &str) -> Result<Limit, String> {
    let mut parts = text.split(',').map(str::trim);
    let rate = parts.next().unwrap_or_default().into();
    let mut limit = Limit { rate, ..Limit::default() };
    for part in parts {
        let bad = |_| format!("{part:?} needs a whole number");
        match part.split_once('=') {
            Some(("burst", value)) => limit.burst = Some(value.parse().map_err(bad)?),
            Some(("per", value)) => limit.per = Some(value.into()),
            Some(("prefix4", value)) => limit.prefix4 = Some(value.parse().map_err(bad)?),
            Some(("prefix6", value)) => limit.prefix6 = Some(value.parse().map_err(bad)?),
            Some(("ban", value)) => limit.ban = Some(value.into()),
            Some(("over", value)) => limit.over = Some(value.into()),
            _ => {
                return Err(format!(
                    "{part:?} is not burst=, per=, prefix4=, prefix6=, ban= or over="
                ));
            }
        }
    }
    Ok(limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ttls() {
        for (text, expected) in [("90s", 90), ("1h", 3600), ("600", 600), ("1500ms", 2), ("-1", -1)]
        {
            assert_eq!(ttl(text), Ok(expected));
        }
        for text in ["9999999999", "99999999999999999999999", "999y"] {
            assert_eq!(ttl(text), Ok(-1), "{text}");
            assert!(seconds(text).is_err(), "{text}");
        }
        for text in ["0", "0s", "-2", "", "soon"] {
            assert!(ttl(text).is_err(), "{text}");
        }
    }

    #[test]
    fn limits() {
        let parsed = limit("200/s,burst=50,per=src,prefix4=24").unwrap();
        assert_eq!(
            (parsed.burst, parsed.per.as_deref(), parsed.prefix4),
            (Some(50), Some("src"), Some(24))
        );
        assert!(limit("200/s,brust=5").unwrap_err().contains("brust"));
    }
}
