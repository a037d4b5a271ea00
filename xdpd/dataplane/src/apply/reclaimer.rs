//! A thread that waits for grace periods and frees large values on the engine's behalf.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use xdpd_policy::error::{Context, Result};

use crate::maps::grace::Grace;

/// Identifies the grace period that starts when the ticket is taken.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Ticket(u64);

enum Job {
    Wait(Ticket),
    Run(Box<dyn FnOnce() + Send>),
}

pub struct Reclaimer {
    jobs: mpsc::Sender<Job>,
    issued: u64,
    passed: Arc<AtomicU64>,
}

impl Reclaimer {
    pub fn spawn() -> Result<Self> {
        let (grace, (jobs, queue), passed) = (Grace::new()?, mpsc::channel(), Arc::default());
        let reclaimer = Self { jobs, issued: 0, passed: Arc::clone(&passed) };
        let thread = thread::Builder::new().name("reclaimer".into());
        thread.spawn(move || work(&queue, &grace, &passed)).context("cannot start a thread")?;
        Ok(reclaimer)
    }

    pub fn take_ticket(&mut self) -> Ticket {
        self.issued += 1;
        let _ = self.jobs.send(Job::Wait(Ticket(self.issued)));
        Ticket(self.issued)
    }

    pub fn has_passed(&self, ticket: Ticket) -> bool {
        ticket <= Ticket(self.passed.load(Ordering::Acquire))
    }

    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        let _ = self.jobs.send(Job::Run(Box::new(work)));
    }
}

/// One grace period serves all the tickets that were taken before it began.
fn work(queue: &mpsc::Receiver<Job>, grace: &Grace, passed: &AtomicU64) {
    while let Ok(first) = queue.recv() {
        let (mut latest, mut others) = (None, Vec::new());
        for job in [first].into_iter().chain(queue.try_iter()) {
            match job {
                Job::Wait(ticket) => latest = Some(ticket),
                Job::Run(work) => others.push(work),
            }
        }
        if let Some(Ticket(number)) = latest {
            while let Err(cause) = grace.wait() {
                tracing::warn!("{cause}");
                thread::sleep(Duration::from_secs(1));
            }
            passed.store(number, Ordering::Release);
        }
        others.into_iter().for_each(|work| work());
    }
}
