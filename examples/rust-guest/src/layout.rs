//! What the example guests and their VMM agree on. Addresses are virtual unless they say otherwise.

pub const PAGE: u64 = 4 << 10;

/// Everything below is the program's and the VMM's.
pub const HEAP: u64 = 8 << 20;
/// From here to the end, pages lie in physical memory in reverse order.
pub const SCATTERED: u64 = 15 << 20;
pub const END: u64 = 16 << 20;

/// Takes one byte of text.
pub const TEXT_PORT: u16 = 0xe9;
/// Takes the exit status.
pub const EXIT_PORT: u16 = 0xf4;

/// `ram_base` is the physical address of the first byte of memory.
pub fn physical(ram_base: u64, address: u64) -> u64 {
    let page = address / PAGE * PAGE;
    ram_base + address % PAGE + if page < SCATTERED { page } else { SCATTERED + END - PAGE - page }
}
