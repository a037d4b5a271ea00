//! One reader's queue of samples. It thins them out when full, so its size is bounded.

use std::sync::Arc;
use std::time::Instant;

use xdpd_abi::sampling::Sampled;
use xdpd_guard::{Sample, StackCounts};
use xdpd_host::counters::Counters;

const MAX_SAMPLES: usize = 8192;

pub struct SampleQueue {
    samples: Vec<Arc<Sampled>>,
    /// One in this many samples is kept.
    thinning: u32,
    since: Instant,
    /// The stack's counters at that time.
    counters: Counters,
}

impl SampleQueue {
    pub fn new() -> Self {
        Self { samples: Vec::new(), thinning: 1, since: Instant::now(), counters: Counters::read() }
    }

    pub fn add(&mut self, samples: &[Arc<Sampled>]) {
        self.samples
            .extend(samples.iter().filter(|_| fastrand::u32(..self.thinning) == 0).cloned());
        if self.samples.len() > MAX_SAMPLES {
            self.samples.retain(|_| fastrand::bool());
            self.thinning = self.thinning.saturating_mul(2);
        }
    }

    /// Returns what the queue has, and starts it anew.
    pub fn take(&mut self) -> Batch {
        let queue = std::mem::replace(self, Self::new());
        let since = |count: fn(&Counters) -> u64| {
            count(&self.counters).saturating_sub(count(&queue.counters)) as f64
        };
        let counts = StackCounts {
            udp_without_socket: since(|counters| counters.udp_without_socket),
            taken: since(|counters| counters.udp_with_socket + counters.forwarded),
            unknown_protocol: since(|counters| counters.unknown_protocol),
        };
        Batch { seconds: (self.since - queue.since).as_secs_f64(), counts, queue }
    }
}

pub struct Batch {
    pub seconds: f64,
    /// What the network stack has done with packets meanwhile.
    pub counts: StackCounts,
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
