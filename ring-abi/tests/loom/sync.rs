//! Loom's atomics, with the ordering on one line of the shipped source weakened on request.

use std::panic::Location;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst};

use loom::sync::atomic;

/// Names the line, as `ring.rs:59`.
pub const VARIABLE: &str = "VERBRING_WEAKEN";

/// The next weaker ordering on the named line, and `order` on any other.
#[track_caller]
fn maybe_weakened(order: Ordering) -> Ordering {
    static LINE: LazyLock<Option<String>> = LazyLock::new(|| std::env::var(VARIABLE).ok());
    let caller = Location::caller();
    match &*LINE {
        Some(line) if format!("{}:{}", caller.file(), caller.line()).ends_with(line) => {
            if order == SeqCst { AcqRel } else { Relaxed }
        }
        _ => order,
    }
}

#[track_caller]
pub fn fence(order: Ordering) {
    atomic::fence(maybe_weakened(order));
}

// A compiler fence opposite `membarrier` is as strong as two full fences, and loom has no other way
// to say that.
pub use fence as compiler_fence;

#[derive(Debug, Default)]
pub struct AtomicU64(atomic::AtomicU64);

impl AtomicU64 {
    #[track_caller]
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(maybe_weakened(order))
    }

    #[track_caller]
    pub fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, maybe_weakened(order));
    }

    #[track_caller]
    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, maybe_weakened(order))
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        order: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        self.0.compare_exchange(old, new, maybe_weakened(order), failure)
    }

    #[track_caller]
    pub fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.0.fetch_or(value, maybe_weakened(order))
    }
}
