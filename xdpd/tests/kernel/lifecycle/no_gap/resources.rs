//! Counts the resources that one daemon holds, to detect leaks.
//!
//! Maps are not counted directly. Only a descriptor, a mapping, a pin or a program can keep a map
//! alive, and those are all counted.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aya::maps::MapInfo;
use aya::programs::loaded_programs;
use xdpd_lab::{Daemon, within};

pub const PINS: &str = "/sys/fs/bpf/xdpd";

#[derive(Debug, PartialEq)]
pub struct Resources {
    pins: BTreeSet<PathBuf>,
    programs: usize,
    cpumap_threads: usize,
    mapped_maps: usize,
    descriptors: usize,
    threads: usize,
}

impl Resources {
    pub fn when_settled(daemon: &Daemon) -> Self {
        // Wait for two equal readings: the last client's connection and a replaced program take a
        // moment to be freed.
        let mut last = Self::of(daemon);
        for _ in 0..100 {
            std::thread::sleep(Duration::from_millis(300));
            if std::mem::replace(&mut last, Self::of(daemon)) == last {
                return last;
            }
        }
        panic!("the daemon does not come to rest: {last:#?}")
    }

    fn of(daemon: &Daemon) -> Self {
        let pins = files_in(Path::new(PINS));
        let map_id = |name: &str| {
            let pin = pins.iter().find(|pin| pin.ends_with(name))?;
            Some(MapInfo::from_pin(pin).unwrap().id())
        };
        // Each of this daemon's programs uses one of these maps, and no other program does.
        let ledger =
            ["outcomes-v2", "outcomes", "events", "offers", "threads", "transmits", "contexts"]
                .map(map_id);
        let programs = loaded_programs().flatten().filter(|program| {
            program
                .map_ids()
                .ok()
                .flatten()
                .is_some_and(|ids| ids.iter().any(|id| ledger.contains(&Some(*id))))
        });
        let suffix = format!("/map:{}\n", map_id("cpus").unwrap());
        let names = fs::read_dir("/proc").unwrap().flatten();
        let names =
            names.filter_map(|process| fs::read_to_string(process.path().join("comm")).ok());
        let process = PathBuf::from(format!("/proc/{}", daemon.pid()));
        Self {
            programs: programs.count(),
            cpumap_threads: names.filter(|name| name.ends_with(&suffix)).count(),
            mapped_maps: fs::read_to_string(process.join("maps"))
                .unwrap()
                .matches("bpf-map")
                .count(),
            descriptors: fs::read_dir(process.join("fd")).unwrap().count(),
            threads: fs::read_dir(process.join("task")).unwrap().count(),
            pins,
        }
    }

    /// The resources that outlive the daemon: its pins, programs and cpumap threads.
    pub fn in_the_kernel(self) -> (BTreeSet<PathBuf>, usize, usize) {
        (self.pins, self.programs, self.cpumap_threads)
    }

    /// Checks that the daemon holds no more than `self`. Waits up to a minute for idle threads to
    /// exit and for the kernel to free unused objects.
    #[track_caller]
    pub fn assert_no_leak_in(&self, daemon: &Daemon) {
        let counts = |resources: &Self| {
            [
                resources.programs,
                resources.cpumap_threads,
                resources.mapped_maps,
                resources.descriptors,
                resources.threads,
            ]
        };
        let is_no_more = || {
            let now = Self::of(daemon);
            now.pins == self.pins && counts(&now).iter().zip(counts(self)).all(|(a, b)| *a <= b)
        };
        assert!(counts(self).iter().all(|&count| count > 0), "something is not seen: {self:#?}");
        let is_clean = within(Duration::from_secs(60), is_no_more);
        assert!(is_clean, "at first {self:#?}, and now {:#?}", Self::of(daemon));
    }
}

pub fn files_in(dir: &Path) -> BTreeSet<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { [path].into() }).collect()
}
