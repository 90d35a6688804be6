//! The software adapter's Ethernet port: its switch, its flow rules, and the programs that use them.

mod frame;
mod port;
mod programs;
mod roce;
mod rules;
mod switch;
mod work_queues;

use std::sync::{Mutex, PoisonError};

use verbring_testing::with_time_limit;

/// Runs a test while no other does. They all share the user's one switch, and would get each other's
/// floods.
fn alone(test: impl FnOnce() + Send + 'static) {
    static SWITCH: Mutex<()> = Mutex::new(());
    let _turn = SWITCH.lock().unwrap_or_else(PoisonError::into_inner);
    with_time_limit(test);
}
