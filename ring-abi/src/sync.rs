//! The atomics under the rings. The loom tests compile the same rings over loom's instead.

pub(crate) use core::sync::atomic::{AtomicU64, compiler_fence, fence};
