//! Gives freed memory back to the system.

/// Releases small free blocks, which glibc would keep for ever. Reading BTF or a list leaves many.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Stops glibc from raising its thresholds as large blocks are freed. It would keep up to 64 MiB a
/// thread, out of reach of [`trim`]. These values leave room to compile rules without page faults.
pub fn fix_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` has no preconditions.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
