//! The allocator. The system's keeps what an outage has freed, and gives each thread a peak of its own.

use std::ffi::c_char;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// With one arena, what one worker frees is there for the next. A thread of its own returns it while all are idle.
const OPTIONS: &std::ffi::CStr =
    c"narenas:1,background_thread:true,dirty_decay_ms:3000,muzzy_decay_ms:0,cache_oblivious:false,thp:never";

// jemalloc reads its options before `main`, from this symbol alone. It defines the symbol weakly, as a C string.
#[expect(unsafe_code)]
#[unsafe(export_name = "_rjem_malloc_conf")]
static MALLOC_CONF: std::sync::atomic::AtomicPtr<c_char> =
    std::sync::atomic::AtomicPtr::new(OPTIONS.as_ptr().cast_mut());
