//! Handles, which name the objects in the host and destroy them when dropped.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use zerocopy::FromBytes;

use crate::host::{Host, Mailbox};

/// Calls the verb that destroys the object behind a handle.
type Destroy = fn(&mut Mailbox, u64) -> i32;

/// Destroys its object when it is dropped. Whatever uses the object must hold the handle.
pub(crate) struct Handle {
    value: AtomicU64,
    destroy: Destroy,
    pub host: Arc<Host>,
    /// What the object was created in. Closing a context destroys all that is in it.
    parent: Option<Arc<Handle>>,
}

impl Handle {
    pub fn root(host: Arc<Host>, value: u64, destroy: Destroy) -> Arc<Self> {
        Arc::new(Self { value: value.into(), destroy, host, parent: None })
    }

    pub fn child(self: &Arc<Self>, value: u64, destroy: Destroy) -> Self {
        Self { value: value.into(), destroy, host: self.host.clone(), parent: Some(self.clone()) }
    }

    /// The value to pass to the host. Once the object or its parent is destroyed this is zero,
    /// which the host refuses, because the old value may by then name another object.
    pub fn get(&self) -> u64 {
        let orphaned = self.parent.as_ref().is_some_and(|parent| parent.get() == 0);
        if orphaned { 0 } else { self.value.load(Relaxed) }
    }

    pub fn parent(&self) -> Option<&Arc<Self>> {
        self.parent.as_ref()
    }

    /// The device context that the object belongs to. Panics if it is a context itself.
    pub fn context(&self) -> &Arc<Self> {
        core::iter::successors(self.parent(), |handle| handle.parent()).last().expect("a parent")
    }

    /// The value of `other`, or zero for `None`. Fails with `EINVAL` if that object is destroyed or
    /// belongs to another connection to the device.
    pub fn optional(&self, other: Option<&Self>) -> Result<u64, Errno> {
        let living = |other: &Self| {
            Some(other.get()).filter(|value| *value != 0 && Arc::ptr_eq(&self.host, &other.host))
        };
        other.map_or(Ok(0), |other| living(other).ok_or(Errno::EINVAL))
    }

    pub fn mailbox(&self) -> Result<Mailbox<'_>, Errno> {
        Mailbox::take(&self.host)
    }

    /// The host's copy of an object that was just created.
    pub fn shown<T: FromBytes>(&self) -> T {
        self.host.shown(self.value.load(Relaxed))
    }

    pub fn destroy(&self) -> Result<(), Errno> {
        let code = (self.destroy)(&mut self.mailbox()?, self.get());
        Errno::check(if code < 0 { Errno::EINVAL.0 } else { code })?;
        self.value.store(0, Relaxed);
        Ok(())
    }

    /// Destroys an object that nothing uses, unless that has happened.
    pub fn release(&self) {
        // Retry only if no mailbox was free, since one will be in time. Giving up then would be
        // unsafe: the caller frees the object's rings next, and the host would still be using them.
        while self.get() != 0 && self.destroy() == Err(Errno::ENOMEM) {
            self.host.lend_thread();
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.release();
    }
}
