//! Lists the CPUs, and identifies this boot and this network namespace.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use xdpd_policy::Cpus;
use xdpd_policy::error::{Context, Result, error};

pub fn online_cpus() -> Result<BTreeSet<u32>> {
    cpu_list("/sys/devices/system/cpu/online")
}

/// Returns the possible CPUs, in the order of the values of a per-CPU map.
pub fn possible_cpus() -> Result<BTreeSet<u32>> {
    cpu_list("/sys/devices/system/cpu/possible")
}

fn cpu_list(path: &str) -> Result<BTreeSet<u32>> {
    let text = fs::read_to_string(path).context(format_args!("cannot read {path}"))?;
    text.trim().parse().map(|Cpus(cpus)| cpus).map_err(|cause| error!(Failed, "{path}: {cause}"))
}

/// Identifies the daemon's network namespace among those that exist now.
pub fn namespace_inode() -> Result<u32> {
    let path = "/proc/self/ns/net";
    Ok(fs::metadata(path).context(format_args!("cannot look at {path}"))?.ino() as u32)
}

/// Identifies this boot and namespace. A stored device index is valid only within the same epoch.
pub fn epoch() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    let boot = fs::read_to_string(path).context(format_args!("cannot read {path}"))?;
    Ok(format!("{} {}", boot.trim(), namespace_inode()?))
}
