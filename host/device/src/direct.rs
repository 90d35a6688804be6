//! The device's state for the direct path, on which guests pass short sends to each other without
//! their hosts: the guest's control block, the local keys that it may copy with, and the inboxes
//! mapped into it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbring_abi::Held;
use verbring_abi::direct::Control;
use verbring_abi::ports::Extent;

use crate::hca::DirectPath;

/// How long a change to registered memory waits for a guest thread that may be copying.
const LONGEST_COPY: Duration = Duration::from_secs(1);

/// Maps parts of host files into the guest. A VMM that has one gives its guest the direct path.
pub trait Mapper: Send + Sync {
    /// Maps the `len` bytes at `offset` of `file` over the guest's memory at the guest-physical
    /// `address`, until the result is dropped. All three numbers are multiples of 4096. It must
    /// fail unless the guest has memory there.
    fn map(&self, address: u64, len: u64, file: &Arc<File>, offset: u64) -> io::Result<Mapping>;
}

/// Undoes a [`Mapper::map`] when it is dropped.
pub type Mapping = Box<dyn Send + Sync>;

pub(crate) struct Direct {
    pub path: Arc<dyn DirectPath>,
    pub control: Held<Control>,
    /// The guest's memory behind each local key that it may copy with.
    keys: Mutex<HashMap<u32, Vec<Extent>>>,
    /// The two inboxes of each peer.
    pub mappings: Mutex<HashMap<u32, [Mapping; 2]>>,
    awake: Mutex<u64>,
}

/// Lets the guest copy with a key, until this is dropped.
pub(crate) struct Grant(Arc<Direct>, u32);

impl Direct {
    pub fn new(path: Arc<dyn DirectPath>, control: Held<Control>) -> Self {
        Self { path, control, keys: Mutex::default(), mappings: Mutex::default(), awake: 0.into() }
    }

    pub fn grant(self: &Arc<Self>, key: u32, memory: Vec<Extent>) -> Grant {
        let mut keys = self.keys.lock();
        keys.insert(key, memory);
        self.control.set_key(key, true);
        Grant(self.clone(), key)
    }

    /// Stops the guest from copying with any key whose memory overlaps `range`, and waits up to
    /// `LONGEST_COPY` for a copy in progress. The host then does those copies, through its pins,
    /// which still refer to the registered pages.
    pub fn revoke_within(&self, range: Range<u64>) {
        let overlaps =
            |part: &Extent| part.address < range.end && range.start < part.address + part.len;
        let mut keys = self.keys.lock();
        let revoked = keys.extract_if(|_, memory| memory.iter().any(overlaps));
        let count = revoked.map(|(key, _)| self.control.set_key(key, false)).count();
        drop(keys);
        let deadline = Instant::now() + LONGEST_COPY;
        while count > 0 && self.control.is_held_by_guest() && Instant::now() < deadline {
            std::thread::yield_now();
        }
    }

    /// Tells the guest that a worker is awake for as long as `work` takes.
    pub fn while_awake<T>(&self, work: impl FnOnce() -> T) -> T {
        let count = |step: i64| {
            let mut awake = self.awake.lock();
            *awake = awake.wrapping_add_signed(step);
            self.control.awake().set(*awake);
        };
        count(1);
        let outcome = work();
        count(-1);
        outcome
    }

    /// Whether the guest has direct-path peers and the host has no work under way. The guest then
    /// finds everything new by polling, and need not exit promptly.
    pub fn is_quiet(&self) -> bool {
        self.control.is_quiet() && !self.mappings.lock().is_empty()
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut keys = self.0.keys.lock();
        keys.remove(&self.1);
        self.0.control.set_key(self.1, false);
    }
}
