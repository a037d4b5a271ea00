//! Gives freed memory back to the system.

/// Releases small free blocks that glibc would keep. Reading BTF or a blocklist leaves many.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps glibc from raising its thresholds as large blocks are freed, and so holding up to 64 MiB
/// per thread that [`trim`] cannot release. These values let rules compile without page faults.
pub fn fix_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` has no preconditions.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
