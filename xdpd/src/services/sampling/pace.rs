//! Adapts the sampling rates, so that the samples per second and their cost stay level at any load.

use std::time::{Duration, Instant};

use xdpd_abi::sampling::{Sampled, Stratum, Stride};
use xdpd_dataplane::{STEPS, SamplingRate};

/// How often the ring is emptied and the sampling rates are set.
pub const TICK: Duration = Duration::from_millis(100);
/// The target samples per second over all CPUs: first for all packets, then for each [`Stratum`].
const TARGETS: [f64; STEPS] = [20_000.0, 1500.0, 1500.0, 5000.0];

pub struct Pacer {
    /// For each of `TARGETS`, the packets that its samples have represented since `since`.
    packets: [f64; STEPS],
    since: Instant,
    means: [f64; STEPS],
}

impl Pacer {
    pub fn new() -> Self {
        Self { packets: [0.0; _], since: Instant::now(), means: [1.0; _] }
    }

    pub fn count(&mut self, Sampled { trace, weight, .. }: &Sampled) {
        let stratum = Stratum::of(trace.outcome, || trace.state.into());
        for step in [0, 1 + stratum as usize] {
            self.packets[step] += f64::from(*weight);
        }
    }

    /// Lowers the sampling rate at once but raises it slowly, so bursts do not overflow the ring.
    pub fn adapt(&mut self) {
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        let packets = std::mem::take(&mut self.packets);
        for (step, mean) in self.means.iter_mut().enumerate() {
            *mean = (packets[step] / seconds / TARGETS[step]).max(*mean / 2.0);
        }
    }

    pub fn rates(&self) -> [SamplingRate; STEPS] {
        std::array::from_fn(|step| SamplingRate {
            mean: (self.means[step].ceil() as u32).clamp(1, Stride::MAX_MEAN),
            credit: (1.5 * TARGETS[step] * TICK.as_secs_f64()) as u32,
        })
    }
}
