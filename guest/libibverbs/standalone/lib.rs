//! Makes the library whole: the root of its archive.
#![no_std]

use verbring_libibverbs::system;

#[global_allocator]
static ALLOCATOR: system::Allocator = system::Allocator;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    system::abort(info)
}

/// The precompiled `core` refers to this. Nothing unwinds, so it is never called.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
