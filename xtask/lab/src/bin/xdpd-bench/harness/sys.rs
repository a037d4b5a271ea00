//! The benchmark's unsafe code.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use aya_obj::generated::{bpf_attr, bpf_cmd, perf_event_attr, perf_type_id};
use xdpd_lab::Program;

fn descriptor(result: i64) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just opened this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

/// Attaches a BTF tracepoint program for as long as the result is kept.
pub fn attach_tracepoint(program: &Program) -> io::Result<OwnedFd> {
    // SAFETY: the attributes are plain integers, and come with their size.
    descriptor(unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        attributes.raw_tracepoint.prog_fd = program.0.as_fd().as_raw_fd() as u32;
        let command = bpf_cmd::BPF_RAW_TRACEPOINT_OPEN as i32;
        libc::syscall(libc::SYS_bpf, command, &raw const attributes, size_of::<bpf_attr>())
    })
}

/// The CPU time that all the threads of a process have used.
pub fn cpu_time(pid: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call gets a pointer to a live value of the type that it fills in.
    unsafe {
        assert_eq!(libc::clock_getcpuclockid(pid as i32, &raw mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &raw mut time), 0);
    }
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A hardware performance counter of the calling thread. It includes time in the kernel.
pub struct Counter(File);

impl Counter {
    pub const CYCLES: u64 = 0;
    pub const CACHE_MISSES: u64 = 3;

    /// Returns `None` if the machine has no such counter, as most virtual machines do not.
    pub fn open(event: u64) -> Option<Self> {
        // SAFETY: the attributes are plain integers, and hold their own size.
        let opened = descriptor(unsafe {
            let mut attributes: perf_event_attr = std::mem::zeroed();
            attributes.type_ = perf_type_id::PERF_TYPE_HARDWARE as u32;
            (attributes.size, attributes.config) = (size_of::<perf_event_attr>() as u32, event);
            libc::syscall(libc::SYS_perf_event_open, &raw const attributes, 0, -1, -1, 0u64)
        });
        opened.ok().map(|fd| Self(fd.into()))
    }

    pub fn read(mut self) -> u64 {
        let mut count = [0; 8];
        self.0.read_exact(&mut count).unwrap();
        u64::from_ne_bytes(count)
    }
}
