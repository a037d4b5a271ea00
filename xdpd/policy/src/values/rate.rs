//! How many packets, or bits, in how long.

use std::fmt;
use std::str::FromStr;

use crate::error::quoted;
use crate::text::text_value;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// The longest period and the longest burst, so that a bucket's clock cannot overflow.
pub const MAX_SECONDS: u64 = 366 * DAY;
const TIME_UNITS: [(&str, u64); 4] = [("d", DAY), ("h", HOUR), ("min", 60), ("s", 1)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rate {
    /// `is_quota` is true for `3/10min`, whose packets may all come at once, but not for `10/min`.
    Packets {
        count: u64,
        seconds: u64,
        is_quota: bool,
    },
    BitsPerSecond(u64),
}

impl Rate {
    const BIT_UNITS: [(&str, u64); 4] =
        [("gbit", 1_000_000_000), ("mbit", 1_000_000), ("kbit", 1000), ("bit", 1)];
    const MAX_PACKETS: u64 = 1_000_000_000;
    const MAX_BITS: u64 = 1_000_000_000_000;

    pub const fn per_second(count: u64) -> Self {
        Self::Packets { count, seconds: 1, is_quota: false }
    }

    /// Returns the rate as `(units, seconds)`. A unit is a packet, or a byte for a bit rate.
    pub fn units_per_seconds(self) -> (u64, u64) {
        match self {
            Self::Packets { count, seconds, .. } => (count, seconds),
            Self::BitsPerSecond(bits) => (bits, 8),
        }
    }

    /// Returns traffic as a multiple of this rate. Both arguments are per second.
    pub fn share(self, packets: f64, bytes: f64) -> f64 {
        let (units, seconds) = self.units_per_seconds();
        let amount = if matches!(self, Self::BitsPerSecond(_)) { bytes } else { packets };
        amount * seconds as f64 / units as f64
    }

    fn parse(text: &str) -> Option<Self> {
        let split = |unit: &str| text.strip_suffix(unit).map(str::trim);
        let bits = Self::BIT_UNITS.iter().find_map(|&(unit, scale)| {
            let number = split(unit).or(split(&format!("{unit}/s")))?;
            Some((number.parse::<f64>().ok()? * scale as f64).round() as u64)
        });
        if let Some(bits) = bits {
            return (8..=Self::MAX_BITS).contains(&bits).then_some(Self::BitsPerSecond(bits));
        }
        let (count, period) = text.split_once('/')?;
        let (count, numbered) = (count.trim().parse().ok()?, whole_seconds(period.trim()));
        let is_unit = period.trim().bytes().all(|byte| byte.is_ascii_alphabetic());
        let seconds =
            numbered.or_else(|| whole_seconds(&format!("1{period}")).filter(|_| is_unit))?;
        let is_quota = numbered.is_some() || seconds > HOUR;
        ((1..=Self::MAX_PACKETS).contains(&count) && seconds <= MAX_SECONDS)
            .then_some(Self::Packets { count, seconds, is_quota })
    }
}

/// Parses a time like `10min`. Returns `None` for zero, or if it has a fraction of a second.
fn whole_seconds(text: &str) -> Option<u64> {
    let time = humantime::parse_duration(text).ok()?;
    (time.subsec_nanos() == 0 && !time.is_zero()).then_some(time.as_secs())
}

/// Expresses a time in the largest unit that divides it: 120 gives `(2, "min")`.
fn in_units(seconds: u64) -> (u64, &'static str) {
    let fitting = TIME_UNITS.into_iter().find(|unit| seconds.is_multiple_of(unit.1));
    fitting.map_or((seconds, "s"), |(unit, length)| (seconds / length, unit))
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(&text.to_ascii_lowercase()).ok_or_else(|| {
            format!(
                "{} is not a rate; use 1 to 1000000000 packets in 1s to 366d, like 200/s, 10/min or \
                 3/10min, or 8bit to 1000gbit like 500kbit or 100mbit",
                quoted(text)
            )
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Packets { count, seconds, is_quota } => match in_units(seconds) {
                (number, unit) if is_quota => write!(f, "{count}/{number}{unit}"),
                (_, unit) => write!(f, "{count}/{unit}"),
            },
            Self::BitsPerSecond(bits) => {
                let fitting = Self::BIT_UNITS.into_iter().find(|unit| bits.is_multiple_of(unit.1));
                fitting.map_or(Err(fmt::Error), |(unit, scale)| write!(f, "{}{unit}", bits / scale))
            }
        }
    }
}

text_value!(Rate);

/// A time in whole seconds, such as how long a ban lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seconds(pub u32);

impl FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let seconds = text.parse().ok().or_else(|| whole_seconds(text)?.try_into().ok());
        seconds.filter(|&count| count > 0).map(Self).ok_or_else(|| {
            format!("{} is not a time from a second to a century, like 90s or 1h", quoted(text))
        })
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (number, unit) = in_units(self.0.into());
        write!(f, "{number}{unit}")
    }
}

text_value!(Seconds);
