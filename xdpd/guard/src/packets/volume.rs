//! An amount of traffic.

use std::iter::Sum;
use std::ops::{Add, Div, Mul};

use serde::{Deserialize, Serialize};
use xdpd_policy::Threshold;

use super::sample::Sample;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub passed_packets: f64,
    pub passed_bytes: f64,
    pub dropped_packets: f64,
    pub dropped_bytes: f64,
}

impl Volume {
    pub fn of(samples: &[&Sample]) -> Self {
        samples
            .iter()
            .fold(Self::default(), |sum, sample| sum.and(sample, sample.outcome.is_stopped()))
    }

    pub fn and(mut self, sample: &Sample, is_dropped: bool) -> Self {
        let (packets, bytes) = match is_dropped {
            true => (&mut self.dropped_packets, &mut self.dropped_bytes),
            false => (&mut self.passed_packets, &mut self.passed_bytes),
        };
        *packets += sample.weight;
        *bytes += sample.bytes();
        self
    }

    pub fn packets(self) -> f64 {
        self.passed_packets + self.dropped_packets
    }

    pub fn bytes(self) -> f64 {
        self.passed_bytes + self.dropped_bytes
    }

    /// Returns a volume per second as a multiple of a threshold.
    pub fn load(self, threshold: &Threshold) -> f64 {
        threshold.load(self.packets(), self.bytes())
    }

    /// Returns this volume's share of the packets or of the bytes in `total`, whichever is larger.
    pub fn share_of(self, total: Self) -> f64 {
        (self.packets() / total.packets()).max(self.bytes() / total.bytes())
    }

    fn paired(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            passed_packets: combine(self.passed_packets, other.passed_packets),
            passed_bytes: combine(self.passed_bytes, other.passed_bytes),
            dropped_packets: combine(self.dropped_packets, other.dropped_packets),
            dropped_bytes: combine(self.dropped_bytes, other.dropped_bytes),
        }
    }
}

impl Add for Volume {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.paired(other, f64::add)
    }
}

impl Div<f64> for Volume {
    type Output = Self;

    fn div(self, seconds: f64) -> Self {
        self.paired(self, |amount, _| amount / seconds)
    }
}

impl Mul<f64> for Volume {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.paired(self, |amount, _| amount * factor)
    }
}

impl Sum for Volume {
    fn sum<I: Iterator<Item = Self>>(volumes: I) -> Self {
        volumes.fold(Self::default(), Self::add)
    }
}
