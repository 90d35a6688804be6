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

/// How many warnings have had `words` in them, since the first call in this process.
pub fn warnings(words: &str) -> usize {
    static START: Once = Once::new();
    let recorder = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN);
    START.call_once(|| recorder.with_writer(|| Recorder).init());
    String::from_utf8_lossy(&LOG.lock().unwrap()).matches(words).count()
}
