//! One quantity, measured once in each of several rounds.

use std::fmt;

use serde::ser::{Serialize, SerializeStruct, Serializer};

#[derive(Clone, Debug, Default)]
pub struct Figure(pub Vec<f64>);

impl Figure {
    /// Returns the value that this fraction of the samples does not exceed: 0.5 gives the median.
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let position = share * (sorted.len() - 1) as f64;
        let (low, high) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
        if low == high { low } else { low + (high - low) * position.fract() }
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Returns half the interquartile range.
    pub fn spread(&self) -> f64 {
        (self.quantile(0.75) - self.quantile(0.25)) / 2.0
    }

    /// Subtracts round by round, so that noise that hit both figures in a round cancels out.
    pub fn minus(&self, other: &Self) -> Self {
        self.paired(other, |own, other| own - other)
    }

    pub fn plus(&self, other: &Self) -> Self {
        self.paired(other, |own, other| own + other)
    }

    pub fn over(&self, other: &Self) -> Self {
        self.paired(other, |own, other| own / other)
    }

    /// Combines the figures round by round. The one with fewer rounds is repeated.
    fn paired(&self, other: &Self, combine: fn(f64, f64) -> f64) -> Self {
        let pairs = self.0.iter().cycle().zip(other.0.iter().cycle());
        pairs.take(self.0.len().max(other.0.len())).map(|(&a, &b)| combine(a, b)).collect()
    }
}

impl FromIterator<f64> for Figure {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        Self(samples.into_iter().collect())
    }
}

impl fmt::Display for Figure {
    /// Writes the median to three significant digits, and the spread if there was more than one
    /// round.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let median = self.median();
        let size = median.abs().max(self.spread());
        let digits =
            if size == 0.0 { 0 } else { (2.0 - size.log10().floor()).clamp(0.0, 3.0) as _ };
        write!(out, "{median:.digits$}")?;
        if self.0.len() > 1 {
            write!(out, " ±{:.digits$}", self.spread())?;
        }
        Ok(())
    }
}

impl Serialize for Figure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Figure", 3)?;
        fields.serialize_field("median", &self.median())?;
        fields.serialize_field("spread", &self.spread())?;
        fields.serialize_field("rounds", &self.0)?;
        fields.end()
    }
}

/// Formats a number with thousands separators, such as `1,000,000`.
pub fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        assert_eq!(Figure(vec![12.0, 900.0, 10.0, 11.0, 13.0]).to_string(), "12.0 ±1.0");
    }

    #[test]
    fn ratios_are_taken_round_by_round() {
        let ours = Figure(vec![1.0, 2.0, 4.0]);
        assert_eq!(ours.over(&Figure(vec![10.0, 20.0, 40.0])).to_string(), "0.100 ±0.000");
        assert_eq!(Figure(vec![8.0]).over(&ours).0, [8.0, 4.0, 2.0]);
    }
}
