//! Makes the library whole: the root of the archive that becomes `libibverbs.so.1`.
#![no_std]

use verbring_libibverbs::runtime;

#[global_allocator]
static ALLOCATOR: runtime::Malloc = runtime::Malloc;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    runtime::abort(info)
}

/// The precompiled `core` refers to this. Nothing unwinds, so it is never called.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
