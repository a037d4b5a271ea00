//! Gives freed memory back to the system.

/// Reading BTF or a large list frees many small blocks, which glibc would keep for ever.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no conditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// glibc would raise its thresholds with each large block that is freed, and then keep up to 64 MiB
/// for each thread, which [`trim`] does not reach. These leave room to compile rules without faults.
pub fn fix_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no conditions.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
