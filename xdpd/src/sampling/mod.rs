//! Shares the samples out among their readers. The sampler runs only while it has one.

mod pace;
mod tray;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use xdpd_policy::error::{Context, Result};

use crate::engine::{Engine, Handle};
use pace::Pacer;
pub use tray::Batch;
use tray::Tray;
use xdpd_dataplane::Sampler;

/// How often the ring is emptied and the pace is set.
pub const TICK: Duration = Duration::from_millis(100);

pub struct Sampling {
    engine: Handle,
    sampler: Arc<Sampler>,
    /// Present while the thread runs.
    running: Mutex<Option<Running>>,
}

struct Running {
    trays: Vec<Weak<Mutex<Tray>>>,
    pacer: Pacer,
}

pub struct Reader {
    sampling: Arc<Sampling>,
    tray: Arc<Mutex<Tray>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sampling {
    pub fn new(engine: &Handle) -> Arc<Self> {
        let sampler = engine.snapshot().view.sampler();
        Arc::new(Self { engine: engine.clone(), sampler, running: Mutex::default() })
    }

    pub fn reader(self: &Arc<Self>) -> Result<Reader> {
        let (mut running, tray) = (lock(&self.running), Arc::new(Mutex::new(Tray::new())));
        if running.is_none() {
            let this = self.clone();
            let thread = thread::Builder::new().name("sampler".into()).spawn(move || this.run());
            thread.context("cannot start a thread")?;
            drop(self.sampler.take());
            self.sampler.set_pace(Pacer::new().paces());
            self.switch(true);
        }
        let running =
            running.get_or_insert_with(|| Running { trays: Vec::new(), pacer: Pacer::new() });
        self.deal(running);
        running.trays.push(Arc::downgrade(&tray));
        Ok(Reader { sampling: self.clone(), tray })
    }

    fn switch(&self, is_on: bool) {
        self.sampler.switch(is_on);
        self.engine.post(Engine::follow_readers);
    }

    fn run(&self) {
        loop {
            thread::sleep(TICK);
            let mut running = lock(&self.running);
            running.iter_mut().for_each(|it| self.deal(it));
            running.take_if(|it| it.trays.is_empty());
            let Some(running) = &mut *running else { return self.switch(false) };
            running.pacer.adapt();
            self.sampler.set_pace(running.pacer.paces());
        }
    }

    fn deal(&self, running: &mut Running) {
        let samples = self.sampler.take();
        samples.iter().for_each(|sample| running.pacer.count(sample));
        running.trays.retain(|tray| tray.upgrade().inspect(|it| lock(it).add(&samples)).is_some());
    }
}

impl Reader {
    /// All since the last call.
    pub fn take(&self) -> Batch {
        lock(&self.sampling.running).iter_mut().for_each(|it| self.sampling.deal(it));
        std::mem::replace(&mut *lock(&self.tray), Tray::new()).into_batch()
    }
}
