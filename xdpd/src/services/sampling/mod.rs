//! Gives each reader a copy of the packet samples. The sampler runs only while there are readers.

mod pace;
mod queue;

use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::Mutex;
use tokio::sync::watch;
use xdpd_dataplane::Sampler;
use xdpd_policy::error::Result;

use crate::engine::{Engine, Handle};
use crate::services::supervisor::{Service, on_thread};
use pace::Pacer;
pub use pace::TICK;
pub use queue::Batch;
use queue::SampleQueue;

pub struct Sampling {
    engine: Handle,
    sampler: Arc<Sampler>,
    /// `Some` while the sampler is switched on.
    running: Mutex<Option<Running>>,
    /// Mirrors `running` for the async runtime, which must not wait for that lock.
    is_on: watch::Sender<bool>,
}

struct Running {
    queues: Vec<Weak<Mutex<SampleQueue>>>,
    pacer: Pacer,
}

pub struct Reader {
    sampling: Arc<Sampling>,
    queue: Arc<Mutex<SampleQueue>>,
}

impl Service for Sampling {
    const NAME: &str = "sampler";

    /// The readers decide when sampling is needed, not the policy.
    async fn run(self: Arc<Self>) -> Result<()> {
        let _ = self.is_on.subscribe().wait_for(|&is_on| is_on).await;
        on_thread(self, Self::pace).await
    }
}

impl Sampling {
    pub fn new(engine: &Handle) -> Self {
        let (sampler, is_on) = (engine.snapshot().view.sampler(), watch::Sender::new(false));
        Self { engine: engine.clone(), sampler, running: Mutex::default(), is_on }
    }

    /// Adds a reader, and switches the sampler on for the first one. Blocks.
    pub fn reader(self: &Arc<Self>) -> Reader {
        let (mut running, queue) = (self.running.lock(), Arc::new(Mutex::new(SampleQueue::new())));
        if running.is_none() {
            drop(self.sampler.take());
            self.sampler.set_rates(Pacer::new().rates());
            self.switch(true);
        }
        let running =
            running.get_or_insert_with(|| Running { queues: Vec::new(), pacer: Pacer::new() });
        self.distribute(running);
        running.queues.push(Arc::downgrade(&queue));
        Reader { sampling: self.clone(), queue }
    }

    fn switch(&self, is_on: bool) {
        self.sampler.switch(is_on);
        self.is_on.send_replace(is_on);
        self.engine.post(Engine::follow_readers);
    }

    /// Empties the ring and adapts the sampling rates, until the last reader has gone.
    fn pace(&self) -> Result<()> {
        loop {
            thread::sleep(TICK);
            let mut running = self.running.lock();
            running.iter_mut().for_each(|running| self.distribute(running));
            running.take_if(|running| running.queues.is_empty());
            let Some(running) = &mut *running else {
                self.switch(false);
                return Ok(());
            };
            running.pacer.adapt();
            self.sampler.set_rates(running.pacer.rates());
        }
    }

    fn distribute(&self, running: &mut Running) {
        let samples = self.sampler.take();
        samples.iter().for_each(|sample| running.pacer.count(sample));
        let add = |queue: &Arc<Mutex<SampleQueue>>| queue.lock().add(&samples);
        running.queues.retain(|queue| queue.upgrade().inspect(add).is_some());
    }
}

impl Reader {
    /// Returns all the samples since the last call.
    pub fn take(&self) -> Batch {
        if let Some(running) = &mut *self.sampling.running.lock() {
            self.sampling.distribute(running);
        }
        self.queue.lock().take()
    }
}
