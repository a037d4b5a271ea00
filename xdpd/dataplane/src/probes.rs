//! Asks the running kernel what it supports, and how long programs run.

use std::os::fd::OwnedFd;

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, Stats, enable_stats, is_helper_supported};

/// Whether the kernel lacks multi-buffer XDP. Returns false if the probe itself fails.
pub fn lacks_multi_buffer_xdp() -> bool {
    matches!(is_helper_supported(ProgramType::Xdp, BpfHelper::BPF_FUNC_xdp_load_bytes), Ok(false))
}

/// Makes the kernel time every program until the descriptor is closed. Needs `CAP_SYS_ADMIN`.
pub fn enable_run_time_statistics() -> Option<OwnedFd> {
    enable_stats(Stats::RunTime).ok()
}
