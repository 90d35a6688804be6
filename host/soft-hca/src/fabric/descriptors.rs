//! Opening a file for a moment, even when the guest has used up the process's descriptors.

use std::fs::File;
use std::io;

use parking_lot::Mutex;

static SPARE: Mutex<Option<File>> = Mutex::new(None);

/// Reserves a spare descriptor, unless there is one already.
pub fn keep_spare() {
    refill(&mut SPARE.lock());
}

fn refill(spare: &mut Option<File>) {
    if spare.is_none() {
        *spare = File::open("/proc/self/stat").ok();
    }
}

/// Runs `job`, which must open one file and close it again. If descriptors or memory have run out,
/// it closes the spare and runs `job` once more.
pub fn with_spare<T>(job: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match job() {
        Err(error) if is_shortage(&error) => {
            let mut spare = SPARE.lock();
            *spare = None;
            let outcome = job();
            refill(&mut spare);
            outcome
        }
        outcome => outcome,
    }
}

/// Whether the same call may succeed later.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}
