//! The allocator, and how soon it gives freed memory back.

use libmimalloc_sys::{mi_option_set, mi_option_t};

/// `mi_option_purge_delay`, which the bindings do not name.
const PURGE_DELAY: mi_option_t = 15;
/// The usual second lets a run of large requests hold twice the memory that it uses. With no delay each pays for new pages.
const PURGE_DELAY_MS: std::ffi::c_long = 50;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Call it before any thread exists.
#[allow(unsafe_code)]
pub fn return_memory_soon() {
    // SAFETY: It only stores a number in a table, which no other thread can be reading yet.
    unsafe { mi_option_set(PURGE_DELAY, PURGE_DELAY_MS) };
}
