//! The allocator's settings.

/// Has glibc keep the memory of freed pictures for the next ones, whose page faults would otherwise add up to 3 ms to a 1024x1024
/// request. These are the limits that glibc itself comes to, once it has freed a large enough block.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn keep_freed_blocks() {
    const LARGEST_BLOCK: libc::c_int = 32 << 20;
    // SAFETY: both settings only decide when memory goes back to the kernel.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_BLOCK);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGEST_BLOCK);
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn keep_freed_blocks() {}
