//! One reader's queue of samples. It thins them out when full, so its size is bounded.

use std::sync::Arc;
use std::time::Instant;

use xdpd_abi::sampling::Sampled;
use xdpd_guard::Sample;

const MAX_SAMPLES: usize = 8192;

pub struct SampleQueue {
    samples: Vec<Arc<Sampled>>,
    /// One in this many samples is kept.
    thinning: u32,
    since: Instant,
}

impl SampleQueue {
    pub fn new() -> Self {
        Self { samples: Vec::new(), thinning: 1, since: Instant::now() }
    }

    pub fn add(&mut self, samples: &[Arc<Sampled>]) {
        self.samples
            .extend(samples.iter().filter(|_| fastrand::u32(..self.thinning) == 0).cloned());
        if self.samples.len() > MAX_SAMPLES {
            self.samples.retain(|_| fastrand::bool());
            self.thinning = self.thinning.saturating_mul(2);
        }
    }

    pub fn into_batch(self) -> Batch {
        Batch { seconds: self.since.elapsed().as_secs_f64(), queue: self }
    }
}

pub struct Batch {
    pub seconds: f64,
    queue: SampleQueue,
}

impl Batch {
    /// Returns each sample with the number of packets that it represents.
    pub fn records(&self) -> impl Iterator<Item = (&Sampled, u32)> {
        let SampleQueue { samples, thinning, .. } = &self.queue;
        samples.iter().map(|sample| (&**sample, sample.weight.saturating_mul(*thinning)))
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.records().map(|(record, weight)| Sample::new(record, weight.into())).collect()
    }
}
