//! What the device and the adapter log.

use std::io;
use std::sync::{Mutex, Once};

use tracing_subscriber::filter::LevelFilter;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Recorder;

impl io::Write for Recorder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Records this process's warnings from now on. Some are logged only once in a process, so a test
/// calls this before it causes one that any test looks for.
pub fn record_warnings() {
    static START: Once = Once::new();
    let recorder = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN);
    START.call_once(|| recorder.with_writer(|| Recorder).init());
}

/// How many of the recorded warnings have `words` in them.
pub fn warnings(words: &str) -> usize {
    String::from_utf8_lossy(&LOG.lock().unwrap()).matches(words).count()
}
