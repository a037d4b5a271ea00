//! Gives freed memory back to the system.

/// Reading BTF or a large list frees many small blocks, which glibc would keep for ever.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no conditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
