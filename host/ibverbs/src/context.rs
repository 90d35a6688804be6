//! An open device context, and `Owned`, which destroys an object of that context when dropped.

use std::any::Any;
use std::ffi::c_void;
use std::mem::transmute;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_context, ibv_device_attr, ibv_gid, ibv_port_attr, wr_opcode};

use crate::addresses::Addresses;
use crate::events::Listener;
use crate::library::{Created, Functions, Object, created, done, filled};
use crate::memory::{Keys, locked};
use crate::operations::{self, Basic, Destroy, Extended};
use crate::providers::Provider;

/// The library's context, which is closed when this is dropped.
pub struct Device {
    pub verbs: &'static Functions,
    pub raw: Object<ibv_context>,
}

impl Device {
    pub fn query(&self) -> Result<ibv_device_attr, Errno> {
        // SAFETY: the context is open.
        filled(|attr| unsafe { (self.verbs.ibv_query_device)(self.raw, attr) })
    }

    pub fn query_port(&self, port: u8) -> Result<ibv_port_attr, Errno> {
        // SAFETY: the context is open.
        Ok(filled(|attr| unsafe { (self.verbs.ibv_query_port)(self.raw, port, attr) })?.known)
    }

    pub fn query_gid(&self, port: u8, index: u32) -> Result<ibv_gid, Errno> {
        // SAFETY: the context is open.
        filled(|gid| unsafe { (self.verbs.ibv_query_gid)(self.raw, port, index, gid) })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every user of the context keeps this `Device` alive, so none is left.
        unsafe { (self.verbs.ibv_close_device)(self.raw) };
    }
}

pub struct Context {
    pub verbs: &'static Functions,
    pub basic: Basic,
    pub extended: Extended,
    pub keys: RwLock<Keys>,
    pub addresses: Addresses,
    /// Whether the adapter raises `IBV_EVENT_QP_LAST_WQE_REACHED`, once that is known.
    pub tells_last_receive: OnceLock<bool>,
    pub provider: &'static Provider,
    /// The opcodes that no request may have, one bit each.
    pub missing_opcodes: u32,
    /// Objects that the adapter refused to destroy, children first, to be tried again. A bound
    /// memory window blocks the destruction of its region, and on some adapters of its queue pair.
    /// Those in turn block their parents.
    survivors: Mutex<Vec<(Object<c_void>, Destroy<c_void>)>>,
    pub listener: Listener,
    /// Dropped last.
    pub device: Device,
}

impl Context {
    /// `folder` is the device's directory in sysfs.
    pub fn new(device: Device, provider: &'static Provider, folder: &str) -> Result<Self, Errno> {
        use wr_opcode::{ATOMIC_CMP_AND_SWP, ATOMIC_FETCH_AND_ADD, ATOMIC_WRITE};
        // No provider's `ibv_post_send` has atomic write.
        let mut missing_opcodes = provider.missing_opcodes | 1 << ATOMIC_WRITE;
        if device.query()?.atomic_cap == 0 {
            missing_opcodes |= 1 << ATOMIC_CMP_AND_SWP | 1 << ATOMIC_FETCH_AND_ADD;
        }
        // SAFETY: the context is open.
        let (basic, extended) = unsafe { operations::of(device.raw) };
        Ok(Self {
            verbs: device.verbs,
            basic,
            extended,
            keys: RwLock::default(),
            addresses: Addresses::default(),
            tells_last_receive: OnceLock::new(),
            provider,
            missing_opcodes,
            survivors: Mutex::default(),
            listener: Listener::new(&device, folder)?,
            device,
        })
    }

    /// Creates an object by `verb`.
    ///
    /// # Safety
    ///
    /// `destroy` must be the verb that destroys what `verb` returns.
    pub unsafe fn create<T>(
        self: &Arc<Self>,
        destroy: Destroy<T>,
        verb: impl FnMut() -> Created<T>,
    ) -> Result<Owned<T>, Errno> {
        let raw = created(verb).inspect_err(|errno| locked::explain(*errno, 0))?;
        Ok(Owned { raw, destroy: Some(destroy), context: self.clone() })
    }

    /// Tries again to destroy the objects in `survivors`. Call it after a memory window is
    /// destroyed.
    pub fn destroy_survivors(&self) {
        // SAFETY: nothing else refers to a survivor, and one that is destroyed leaves the list.
        self.survivors.lock().retain(|(object, destroy)| unsafe { destroy(*object) } != 0);
    }
}

/// A libibverbs object that is destroyed when this is dropped. Whoever holds it must also keep the
/// objects that it depends on alive.
pub struct Owned<T> {
    pub raw: Object<T>,
    destroy: Option<Destroy<T>>,
    pub context: Arc<Context>,
}

impl<T> Owned<T> {
    /// Destroys the object early, unless the adapter refuses.
    ///
    /// # Safety
    ///
    /// After a success `raw` must not be used.
    pub unsafe fn destroy(&mut self) -> Result<(), Errno> {
        // SAFETY: `self.destroy` is cleared once the object is destroyed, so here it still exists.
        let outcome = self.destroy.map_or(Ok(()), |destroy| done(|| unsafe { destroy(self.raw) }));
        // `EIO` means that the kernel destroyed the object when its device was removed.
        if matches!(outcome, Ok(()) | Err(Errno::EIO)) {
            self.destroy = None;
            return Ok(());
        }
        outcome
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `raw` is used below only if the destruction fails.
        if let (Err(errno), Some(destroy)) = (unsafe { self.destroy() }, self.destroy) {
            tracing::debug!(%errno, object = std::any::type_name::<T>(), "not destroyed yet");
            // SAFETY: the two function types differ only in the pointee of their argument, so they
            // have the same ABI. The function is called only with this object.
            let destroy = unsafe { transmute::<Destroy<T>, Destroy<c_void>>(destroy) };
            self.context.survivors.lock().push((self.raw.cast(), destroy));
        }
    }
}

/// Downcasts one of the device's trait objects to this back end's type, or fails with `EINVAL`.
pub fn own<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>, Errno> {
    object.downcast().map_err(|_| Errno::EINVAL)
}

/// Unwraps an optional provider function, or fails with `EOPNOTSUPP`.
pub fn provided<F>(function: Option<F>) -> Result<F, Errno> {
    function.ok_or(Errno::EOPNOTSUPP)
}
