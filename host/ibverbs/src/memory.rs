//! Protection domains, and what requests name by a key.
//!
//! A guest's key is only ever looked up. What the provider gets is the pointer that was found.

mod alias;
pub mod locked;
mod region;
mod window;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use verbring_abi::Errno;
use verbring_abi::verbs::ibv_pd;
use verbring_host::hca::Pd;

use crate::context::{Context, Owned};
pub use region::{Region, Registration};
pub use window::{Binder, Window, WindowKey};

pub struct Domain(pub Owned<ibv_pd>);

impl Domain {
    pub fn new(context: &Arc<Context>) -> Result<Self, Errno> {
        let (verbs, raw) = (context.verbs, context.device.raw);
        // SAFETY: the context is open, and the two verbs belong together.
        unsafe { context.create(verbs.ibv_dealloc_pd, || (verbs.ibv_alloc_pd)(raw)) }.map(Self)
    }
}

impl Pd for Domain {}

/// Whoever posts a pointer from here holds the lock until the provider has returned.
#[derive(Default)]
pub struct Keys(pub RwLock<Tables>);

#[derive(Default)]
pub struct Tables {
    /// By their local keys.
    pub regions: HashMap<u32, Registration>,
    /// By their keys without the low byte.
    pub windows: HashMap<u32, Binder>,
}
