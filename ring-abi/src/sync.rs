//! The atomics that the rings use. The loom tests compile the same ring code with loom's atomics.

pub(crate) use core::sync::atomic::{AtomicU64, compiler_fence, fence};
