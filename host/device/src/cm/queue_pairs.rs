//! The numbers of the guest's queue pairs, which are the only ones that it may offer to a peer.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// How many handles the guest has for each number. An XRC queue pair can have several.
#[derive(Clone, Default)]
pub(crate) struct OwnQueuePairs(Arc<Mutex<BTreeMap<u32, usize>>>);

/// Records a queue pair number as the guest's, until this is dropped.
pub(crate) struct Ownership(OwnQueuePairs, u32);

impl OwnQueuePairs {
    pub fn add(&self, number: u32) -> Ownership {
        *self.0.lock().entry(number).or_default() += 1;
        Ownership(self.clone(), number)
    }

    pub fn contains(&self, number: u32) -> bool {
        self.0.lock().contains_key(&number)
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let mut numbers = self.0.0.lock();
        if let Some(handles @ 2..) = numbers.remove(&self.1) {
            numbers.insert(self.1, handles - 1);
        }
    }
}
