//! A `libibverbs.so.1` for the host, which behaves as a vendor's provider and driver do where
//! Soft-RoCE is more forgiving. It aborts the process when the host breaks one of their rules.
//!
//! It is the guests' library, a device and the software adapter in one process, with a profile's
//! differences put between the last two. `verbring_testing::StandIn` sets it up for a test.

mod adapter;
mod machine;
mod profile;
mod queues;

use std::sync::Arc;

#[used]
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = {
    extern "C" fn install() {
        *verbring_libibverbs::system::PLATFORM.lock() = || Arc::new(machine::Machine::start());
    }
    install
};

/// Where hardware would go on to reach the wrong memory, or a provider to crash.
fn require(rule_holds: bool, rule: std::fmt::Arguments) {
    if !rule_holds {
        eprintln!("the host has broken a rule of the provider's: {rule}");
        std::process::abort();
    }
}
