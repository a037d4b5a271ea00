//! Detects the real-time kernels on which one packet's program can interrupt another's.
//!
//! The programs keep the current packet in a per-CPU context, so they must not preempt each other.
//! Under PREEMPT_RT a per-CPU lock ensured that, until Linux 6.18 made the lock depend on
//! `CONFIG_PREEMPT_RT_NEEDS_BH_LOCK`, which is off by default (commit 3253cb49cbad).

use std::fs::{self, File};
use std::io;

use flate2::read::GzDecoder;
use xdpd_policy::error::{Result, bail};

const LOCK_OPTION: &str = "CONFIG_PREEMPT_RT_NEEDS_BH_LOCK";

/// Refuses a kernel on which two packets could share one context.
pub fn require_exclusive_cpus() -> Result<()> {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    if !read("version").split_whitespace().any(|word| word == "PREEMPT_RT") {
        return Ok(());
    }
    let release = read("osrelease").trim().to_owned();
    let config = kernel_config(&release);
    if has_lock(&release, config.as_deref().unwrap_or_default()) {
        return Ok(());
    }
    let finding = match config {
        Some(_) => format!("without {LOCK_OPTION}"),
        None => format!(
            "and neither /proc/config.gz nor /boot/config-{release} shows that it has {LOCK_OPTION}"
        ),
    };
    bail!(
        Refused,
        "Linux {release} is a PREEMPT_RT kernel {finding}. XDP programs on one CPU can then \
         interrupt each other, and a packet could get another packet's verdict; boot a kernel \
         without PREEMPT_RT, or one built with {LOCK_OPTION}=y"
    )
}

fn kernel_config(release: &str) -> Option<String> {
    let built_in = File::open("/proc/config.gz").map(GzDecoder::new).and_then(io::read_to_string);
    built_in.or_else(|_| fs::read_to_string(format!("/boot/config-{release}"))).ok()
}

/// Whether a real-time kernel has the lock. The config overrides the version, because of backports.
fn has_lock(release: &str, config: &str) -> bool {
    match config.lines().find(|line| line.split([' ', '=']).any(|word| word == LOCK_OPTION)) {
        Some(line) => line.ends_with("=y"),
        None => {
            let numbers = release.split(['.', '-', '+']).map_while(|word| word.parse::<u32>().ok());
            numbers.take(2).lt([6, 18])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_config_decides_and_otherwise_the_version() {
        let (on, off) = (format!("{LOCK_OPTION}=y\n"), format!("# {LOCK_OPTION} is not set\n"));
        for (release, config, expected) in [
            ("6.1.0-40-rt-amd64", "", true),
            ("6.12.48+deb13-rt-amd64", "CONFIG_PREEMPT_RT=y\n", true),
            ("6.17.5-rt7", &off, false),
            ("6.18+unreleased-rt-amd64", "", false),
            ("6.18.2", &off, false),
            ("6.18.2", &on, true),
            ("7.0.1-realtime", "CONFIG_PREEMPT_RT=y\n", false),
        ] {
            assert_eq!(has_lock(release, config), expected, "{release} {config}");
        }
    }
}
