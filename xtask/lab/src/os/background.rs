//! A command that runs beside a test or a benchmark, and never outlives it.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::os::shell::{Ran, eventually};

pub struct Background {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        Self::spawn(command, Stdio::from)
    }

    /// Like [`Self::start`], but standard output is a pipe, in `child.stdout`.
    pub fn piped(command: &mut Command) -> Self {
        Self::spawn(command, |_| Stdio::piped())
    }

    fn spawn(command: &mut Command, redirect: fn(File) -> Stdio) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdout(redirect(stdout.reopen().unwrap())).stderr(stderr.reopen().unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Standard output and standard error so far.
    pub fn output(&self) -> String {
        text(&self.stdout) + &text(&self.stderr)
    }

    #[track_caller]
    pub fn says(&self, words: &str) {
        let stat = format!("/proc/{}/stat", self.child.id());
        let has_ended = || fs::read_to_string(&stat).unwrap().contains(") Z ");
        eventually(&format!("it says {words:?}"), || self.output().contains(words) || has_ended());
        assert!(self.output().contains(words), "it ended without saying {words:?}");
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits for the command to exit by itself.
    #[track_caller]
    pub fn finish(mut self) -> Ran {
        eventually("the command ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap().code().unwrap_or(-1);
        Ran { status, stdout: text(&self.stdout), stderr: text(&self.stderr) }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("A command in the background wrote:\n{}", self.output());
        }
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into()
}
