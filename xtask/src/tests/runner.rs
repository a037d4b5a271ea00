//! Runs kernel tests on the host, each in a process of its own, and several at once where they allow it.

use std::process::Stdio;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::marks::{Mark, Test};
use crate::programs::TestPrograms;
use crate::shell::as_root;

/// More than one, since a typical test spends half its time waiting for RCU grace periods and the
/// disk.
const TESTS_PER_CPU: usize = 2;
const WAITING_TESTS_AT_ONCE: usize = 4;

/// Hands each test to the next thread that is free.
struct Queue<'a>(Mutex<std::vec::IntoIter<&'a Test>>);

impl<'a> Queue<'a> {
    fn of(tests: &[&'a Test], belongs: impl Fn(&Test) -> bool) -> Self {
        let chosen: Vec<_> = tests.iter().copied().filter(|test| belongs(test)).collect();
        Self(Mutex::new(chosen.into_iter()))
    }

    /// Runs tests until none is left. Returns the names of those that failed.
    fn drain(&self, programs: &TestPrograms) -> Vec<&'a str> {
        let next = || self.0.lock().unwrap_or_else(PoisonError::into_inner).next();
        let failed = std::iter::from_fn(next).filter(|test| !passes(programs, test));
        failed.map(|test| &*test.name).collect()
    }
}

pub fn run(programs: &TestPrograms, tests: &[&Test]) -> Result<()> {
    let alone = Queue::of(tests, |test| test.has(Mark::IdleCpus));
    let waiting = Queue::of(tests, |test| !test.has(Mark::IdleCpus) && test.has(Mark::LittleCpu));
    let others = Queue::of(tests, |test| !test.has(Mark::IdleCpus) && !test.has(Mark::LittleCpu));
    let cpus = thread::available_parallelism()?.get();
    let mut failed: Vec<&str> = thread::scope(|scope| {
        let queues = std::iter::repeat_n(&waiting, WAITING_TESTS_AT_ONCE)
            .chain(std::iter::repeat_n(&others, TESTS_PER_CPU * cpus));
        let threads: Vec<_> = queues.map(|queue| scope.spawn(|| queue.drain(programs))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.flat_map(|failed| failed.unwrap_or(vec!["the runner itself"])).collect()
    });
    failed.extend(alone.drain(programs));
    println!("{} passed, {} failed", tests.len() - failed.len(), failed.len());
    ensure!(failed.is_empty(), "these kernel tests failed:\n  {}", failed.join("\n  "));
    Ok(())
}

/// Runs a test and returns whether it passed. Prints one line, and the test's output if it failed.
fn passes(programs: &TestPrograms, test: &Test) -> bool {
    let start = Instant::now();
    let output = as_root(&programs[test.program]).and_then(|mut command| {
        Ok(command.args(["--exact", &test.name]).stdin(Stdio::null()).output()?)
    });
    let details = match output {
        Ok(output) if output.status.success() => None,
        Ok(output) => {
            Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
        }
        Err(cause) => Some(cause.to_string()),
    };
    let verdict = details.as_ref().map_or("ok".into(), |text| format!("FAILED\n{text}"));
    println!("{:6.1} s  {} ... {verdict}", start.elapsed().as_secs_f64(), test.full_name());
    details.is_none()
}
