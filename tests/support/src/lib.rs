//! What every test of the workspace shares: visible skips, time-outs and child processes.
#![forbid(unsafe_code)]

mod compiling;
mod needs;
mod network;
mod pairs;
mod process;
mod seeds;
mod stand_in;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

pub use compiling::{compile_c, compile_once, in_repository, is_prebuilt};
pub use needs::{
    conda_prefix, has_file, has_kvm, has_memory, has_namespaces, has_no_real_adapter, has_programs,
    has_ring_0, has_verbs_header, is_in_lab, is_root,
};
pub use network::in_own_network;
pub use pairs::{run_calibrated, run_server_and_client};
pub use process::{Finished, Running, run};
pub use seeds::seeded_inputs;
pub use stand_in::{PROFILES, StandIn};

/// How long anything in a test may take. Generous, because the lab emulates its processor.
pub const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Runs `test` on a thread of its own and fails if it outlasts [`TIME_LIMIT`].
pub fn with_time_limit<T: Send + 'static>(test: impl FnOnce() -> T + Send + 'static) -> T {
    with_time_limit_as(thread::current().name().unwrap_or("test"), test)
}

/// The same with a name for the thread, under which a panic or a skip is reported.
pub fn with_time_limit_as<T: Send + 'static>(
    name: &str,
    test: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (running, ended) = mpsc::channel::<()>();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let _running = running;
        test()
    });
    let thread = thread.expect("a thread");
    let timed_out = ended.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout);
    assert!(!timed_out, "no result after {TIME_LIMIT:?}");
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
