//! Finds a daemon's maps and cpumap threads through /proc.

use std::collections::BTreeMap;
use std::fs;

use crate::Daemon;
use crate::os::sys;

impl Daemon {
    /// The daemon's open maps: each id, with the bytes that the kernel charges for that map.
    pub fn open_maps(&self) -> BTreeMap<u32, f64> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.pid())).unwrap().flatten();
        let maps = files.filter_map(|file| {
            let text = fs::read_to_string(file.path()).ok()?;
            let value = |key| text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
            Some((value("map_id:")?.parse().ok()?, value("memlock:")?.parse().ok()?))
        });
        maps.collect()
    }

    /// Gives the daemon's cpumap thread on `cpu` real-time priority, so that it takes each packet
    /// at once.
    pub fn prioritize_pool_thread(&self, cpu: usize) {
        let maps = self.open_maps();
        let is_ours = |process: &fs::DirEntry| {
            let name = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
            maps.keys().any(|id| name.trim() == format!("cpumap/{cpu}/map:{id}"))
        };
        let thread =
            fs::read_dir("/proc").unwrap().flatten().find(is_ours).expect("no such thread");
        sys::give_real_time_priority(thread.file_name().to_str().unwrap().parse().unwrap());
    }
}
