//! Thin wrappers around the operating system: processes, system calls and kernel counters.

pub mod background;
pub mod netstat;
pub mod shell;
pub mod sys;
