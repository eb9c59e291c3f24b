//! Sets the global allocator, and how soon it returns freed memory to the operating system.

use libmimalloc_sys::{mi_option_set, mi_option_t};

/// `mi_option_purge_delay`, which the bindings do not name.
const PURGE_DELAY: mi_option_t = 15;
/// With the default delay of one second, a run of large requests holds twice the memory that it
/// uses. With no delay at all, every request pays for new pages.
const PURGE_DELAY_MS: std::ffi::c_long = 50;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Makes the allocator return freed memory sooner. Call this before any other thread exists.
#[allow(unsafe_code)]
pub fn shorten_purge_delay() {
    // SAFETY: It only stores a number in a table, which no other thread can be reading yet.
    unsafe { mi_option_set(PURGE_DELAY, PURGE_DELAY_MS) };
}
