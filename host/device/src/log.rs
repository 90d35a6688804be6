//! Keeps a guest from filling the log.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Counts something that a guest can cause at will.
#[derive(Default)]
pub(crate) struct Rarely(AtomicU64);

impl Rarely {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Counts one occurrence. Returns the total if this one should be logged: the first, the tenth,
    /// the hundredth and so on.
    pub fn count(&self) -> Option<u64> {
        let times = self.0.fetch_add(1, Relaxed) + 1;
        (10_u64.pow(times.ilog10()) == times).then_some(times)
    }
}

/// Logs a warning the first time that this call site is reached, the tenth, the hundredth and so
/// on.
macro_rules! warn_rarely {
    ($($line:tt)*) => {{
        static RARELY: $crate::log::Rarely = $crate::log::Rarely::new();
        if let Some(times) = RARELY.count() {
            tracing::warn!(times, $($line)*);
        }
    }};
}

pub(crate) use warn_rarely;
