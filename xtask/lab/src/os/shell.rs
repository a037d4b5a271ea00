//! Runs commands in the calling thread's namespaces. Failures panic, since they mean that the test
//! setup is broken.

use std::process::{Command, Output};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::scale::scaled;

/// The exit status and output of a finished command.
#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        match command.output() {
            Ok(output) => output.into(),
            Err(cause) => panic!("cannot start {command:?}: {cause}"),
        }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 0, "{self:?}");
        self
    }

    /// Checks the exit status, and that standard error has each of the words.
    #[track_caller]
    pub fn ends(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in {self:?}");
        }
        self
    }
}

/// Runs a command without a shell. `line` is split at whitespace.
#[track_caller]
pub fn try_run(line: &str) -> Ran {
    let mut words = line.split_whitespace();
    Ran::of(Command::new(words.next().unwrap_or_default()).args(words))
}

#[track_caller]
pub fn run(line: &str) -> String {
    let ran = try_run(line);
    assert_eq!(ran.status, 0, "`{line}` failed: {ran:?}");
    ran.stdout
}

/// Polls `check` until it is true. Panics after a minute, or after ten in an emulated guest.
#[track_caller]
pub fn eventually(what: &str, check: impl FnMut() -> bool) {
    assert!(within(Duration::from_secs(scaled(60, 600)), check), "gave up waiting until {what}");
}

pub fn within(time: Duration, mut check: impl FnMut() -> bool) -> bool {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(2));
    while !check() {
        if start.elapsed() > time {
            return false;
        }
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
    true
}
