//! Checks the daemon's capabilities, since the kernel would only say "operation not permitted".

use std::fs;

use itertools::Itertools;

use xdpd_policy::error::{Context, Result, bail, error};

const NET_ADMIN: u32 = 12;
const SYS_ADMIN: u32 = 21;
const PERFMON: u32 = 38;
const BPF: u32 = 39;

pub fn require() -> Result<()> {
    let path = "/proc/self/status";
    let status = fs::read_to_string(path).context(format_args!("cannot read {path}"))?;
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let effective = mask.ok_or_else(|| error!(Failed, "{path} shows no capabilities"))?;
    let has = |bit: u32| effective >> bit & 1 != 0;
    let needs = [
        ("CAP_BPF", has(BPF) || has(SYS_ADMIN)),
        ("CAP_NET_ADMIN", has(NET_ADMIN)),
        ("CAP_PERFMON", has(PERFMON) || has(SYS_ADMIN)),
    ];
    let missing = needs.iter().filter(|(_, met)| !met).map(|(name, _)| name).join(", ");
    if !missing.is_empty() {
        bail!(Refused, "xdpd lacks {missing}; run it as root, or add that to AmbientCapabilities=");
    }
    Ok(())
}
