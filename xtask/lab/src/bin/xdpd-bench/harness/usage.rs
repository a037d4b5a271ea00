//! Measures elapsed time, and the memory of a process.

use std::fs;
use std::time::Instant;

pub const MIB: f64 = 1024.0 * 1024.0;

/// Returns the number after `key` in the text of a /proc file.
fn number(text: &str, key: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

/// Returns a figure of /proc/PID/status, such as `VmRSS:`, in MiB.
pub fn memory(pid: u32, key: &str) -> f64 {
    number(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), key).unwrap() / 1024.0
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}
