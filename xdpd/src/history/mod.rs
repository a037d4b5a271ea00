//! Remembers which holder had which entry at what time, for `xdpctl why`.
//!
//! A separate thread compares each state of the sets with the previous one, so no ban waits. The
//! history is not a `Service`, because it starts before the engine and stops after it.

mod answer;
mod events;
mod log;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use xdpd_lists::Prefix;
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{Sets, Time};
use xdpd_proto::v1::WhyResponse;

use crate::threads;
use log::{Bounds, Log};
pub use log::{purge, restore};

/// If this many jobs are queued, a new state replaces the last queued state.
const MAX_WAITING: usize = 1024;
/// How often an idle history deletes its expired events.
const IDLE_TRIM: Duration = Duration::from_secs(3600);

type Question = Box<dyn FnOnce(&mut Log, &Sets) + Send>;

enum Job {
    Record(Time, Sets),
    Ask(Question),
}

#[derive(Default)]
struct Shared {
    jobs: Mutex<VecDeque<Job>>,
    has_jobs: Condvar,
    problem: Mutex<Option<String>>,
}

#[derive(Clone)]
pub struct History(Arc<Shared>);

impl History {
    /// Starts the history's thread. `sets` are the sets as the previous daemon stored them.
    pub fn open(dir: &Path, sets: Sets) -> Result<Self> {
        let (history, log) = (Self(Arc::default()), Log::new(dir, Bounds::DEFAULT, Time::now()));
        let worker = history.clone();
        threads::spawn("history", move || worker.run(log, sets)).map(|()| history)
    }

    pub fn record(&self, sets: &Sets) {
        let mut jobs = self.0.jobs.lock();
        let is_full = jobs.len() >= MAX_WAITING;
        jobs.pop_back_if(|last| is_full && matches!(last, Job::Record(..)));
        jobs.push_back(Job::Record(Time::now(), sets.clone()));
        self.0.has_jobs.notify_one();
    }

    /// Runs `question` on the history's thread, once all earlier states are in the log. Blocks.
    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Log, &Sets) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let job = move |log: &mut Log, sets: &Sets| drop(sender.send(question(log, sets)));
        self.0.jobs.lock().push_back(Job::Ask(Box::new(job)));
        self.0.has_jobs.notify_one();
        answer.blocking_recv().context("the history has stopped")
    }

    /// Returns who holds or has held an address. Blocks.
    pub fn why(&self, address: Prefix, at: Option<Time>) -> Result<WhyResponse> {
        self.ask(move |log, sets| answer::why(log, sets, address, at, Time::now()))
    }

    /// Returns the bytes of the database file, which are empty if no history is kept. Blocks.
    pub fn image(&self) -> Result<Vec<u8>> {
        self.ask(|log, _| log.image().context("cannot read the history"))?
    }

    /// Writes the queued states and closes the database. Blocks.
    pub fn close(&self) {
        let _ = self.ask(|log, _| log.close());
    }

    pub fn problem(&self) -> Option<String> {
        self.0.problem.lock().clone()
    }

    fn run(&self, mut log: Log, mut sets: Sets) {
        loop {
            let mut waiting = self.0.jobs.lock();
            self.0.has_jobs.wait_while_for(&mut waiting, |jobs| jobs.is_empty(), IDLE_TRIM);
            let jobs = std::mem::take(&mut *waiting);
            drop(waiting);
            let (mut events, is_idle) = (Vec::new(), jobs.is_empty());
            for job in jobs {
                match job {
                    Job::Record(at, later) => {
                        events.extend(events::between(&sets, &later, at));
                        sets = later;
                    }
                    Job::Ask(question) => {
                        log.append(&std::mem::take(&mut events), Time::now());
                        question(&mut log, &sets);
                    }
                }
            }
            if !events.is_empty() || is_idle || !log.is_tried {
                log.append(&events, Time::now());
            }
            self.0.problem.lock().clone_from(&log.problem);
        }
    }
}
