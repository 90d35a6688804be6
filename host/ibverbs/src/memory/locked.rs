//! Warns the user when a verb has probably failed because of the locked-memory limit.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use verbring_abi::Errno;

/// An estimate of the locked memory that a queue needs. Only the provider knows the real size.
const QUEUE_KIB: u64 = 1 << 10;

/// Call this after failing to create an object of `size` bytes, or zero if the size is unknown. It
/// warns, once, if the limit is the likely cause.
pub fn explain(errno: Errno, size: usize) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !matches!(errno, Errno::ENOMEM | Errno::EPERM) {
        return;
    }
    let Some(limit) = getrlimit(Resource::Memlock).current.map(|bytes| bytes >> 10) else { return };
    // An unaligned range takes up to two more pages.
    let needed = if size == 0 { QUEUE_KIB } else { size as u64 / 1024 + 8 };
    let pinned = pinned_kib().unwrap_or(0);
    if pinned + needed > limit && !SAID.swap(true, Relaxed) {
        tracing::warn!(
            "the adapter cannot pin more memory: {pinned} KiB are pinned, and the locked-memory \
             limit is {limit} KiB. Raise it with `ulimit -l unlimited`, with `memlock` in \
             /etc/security/limits.conf, or with LimitMEMLOCK= in a systemd unit"
        );
    }
}

fn pinned_kib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.strip_suffix("kB"));
    line?.trim().parse().ok()
}
