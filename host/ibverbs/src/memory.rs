//! Protection domains, and the tables that find regions and memory windows by key.
//!
//! Where a provider needs a pointer to a region or a window, the guest gives a key. The key is only
//! looked up, and the provider gets the host's own pointer.

mod alias;
pub mod locked;
mod region;
mod window;

use std::collections::HashMap;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_pd;
use verbring_host::hca::Pd;

use crate::context::{Context, Owned};
pub use region::{Region, Registration};
pub use window::{Binder, Window, WindowKey};

pub struct Domain(pub Owned<ibv_pd>);

impl Domain {
    pub fn new(context: &Arc<Context>) -> Result<Self, Errno> {
        let verbs = context.verbs;
        let raw = context.device.raw;
        // SAFETY: the context is open, and `ibv_dealloc_pd` is the destructor for a new PD.
        unsafe { context.create(verbs.ibv_dealloc_pd, || (verbs.ibv_alloc_pd)(raw)) }.map(Self)
    }
}

impl Pd for Domain {}

/// The key tables. A post that uses a pointer from them holds their lock until the provider
/// returns, so that the object cannot be destroyed meanwhile.
#[derive(Default)]
pub struct Keys {
    /// By their local keys.
    pub regions: HashMap<u32, Registration>,
    /// By their keys without the low byte.
    pub windows: HashMap<u32, Binder>,
}
