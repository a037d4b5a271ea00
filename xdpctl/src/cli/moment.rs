//! Parses a past time, such as `03:00` or `2h ago`.

use jiff::civil::{DateTime, Time};
use jiff::{Span, Timestamp, ZonedDateTime};

pub fn past(text: &str) -> Result<Timestamp, &'static str> {
    relative_to(text.trim(), &ZonedDateTime::now())
        .ok_or("write it like 03:00, '2030-01-31 03:00', 2030-01-31T02:00:00Z or '2h ago'")
}

/// A time without a zone is local. One without a date is the latest such time before `now`.
fn relative_to(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if let Ok(exact) = text.parse() {
        return Some(exact);
    }
    if let Ok(local) = text.parse::<DateTime>() {
        return Some(local.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    }
    if let Some(clock) = text.contains(':').then(|| format!("{text:0>5}").parse::<Time>().ok()) {
        let today = now.with().time(clock?).build().ok()?;
        return Some(if today > *now { today.yesterday().ok()? } else { today }.timestamp());
    }
    Some(now.checked_sub(text.parse::<Span>().ok()?.abs()).ok()?.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_local_unless_it_says_otherwise() {
        let now: ZonedDateTime = "2030-01-31T12:00+02:00[+02:00]".parse().unwrap();
        for (text, expected) in [
            ("2030-01-31T03:00:00.5Z", "2030-01-31T03:00:00.5Z"),
            ("2030-01-31 03:00+01:00", "2030-01-31T02:00:00Z"),
            ("2030-01-31 03:00", "2030-01-31T01:00:00Z"),
            ("3:00", "2030-01-31T01:00:00Z"),
            ("15:00:30", "2030-01-30T13:00:30Z"),
            ("2h ago", "2030-01-31T08:00:00Z"),
            ("1d", "2030-01-30T10:00:00Z"),
        ] {
            assert_eq!(relative_to(text, &now).unwrap().to_string(), expected, "{text}");
        }
        assert_eq!(["", "3", "25:00", "teatime"].map(|text| relative_to(text, &now)), [None; 4]);
    }
}
