//! Address handles, which requests name by a number.

use std::sync::Arc;

use parking_lot::RwLock;
use slab::Slab;
use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_ah, ibv_ah_attr, ibv_global_route};
use verbring_host::hca::Ah;

use crate::context::Owned;
use crate::memory::Domain;

/// The most address handles that may be kept for outstanding requests after the guest has destroyed
/// them.
const MOST_LINGERING: usize = 1 << 16;

/// The adapter's address handle. It stays alive until the requests that use it have completed.
pub struct Address {
    pub handle: Owned<ibv_ah>,
    _pd: Arc<Domain>,
    _counted: Arc<()>,
}

impl Address {
    fn new(pd: &Arc<Domain>, attr: &ibv_ah_attr) -> Result<Arc<Self>, Errno> {
        let context = &pd.0.context;
        // SAFETY: `pd` keeps the PD alive.
        let create = || unsafe { (context.verbs.ibv_create_ah)(pd.0.raw, &mut { *attr }) };
        // SAFETY: `ibv_destroy_ah` is the destructor for an address handle.
        let handle = unsafe { context.create(context.verbs.ibv_destroy_ah, create) }?;
        Ok(Arc::new(Self { handle, _pd: pd.clone(), _counted: context.addresses.1.clone() }))
    }

    /// The address of the port itself, for a request that needs some handle but will not be sent.
    pub fn of_port(pd: &Arc<Domain>, port_num: u8) -> Result<Arc<Self>, Errno> {
        let device = &pd.0.context.device;
        let grh = ibv_global_route { dgid: device.query_gid(port_num, 0)?, ..Default::default() };
        let dlid = device.query_port(port_num)?.lid;
        Self::new(pd, &ibv_ah_attr { grh, dlid, is_global: 1, port_num, ..Default::default() })
    }
}

/// The guest's address handles. A handle's number is its index in the slab plus one. Every
/// [`Address`] holds a clone of the `Arc<()>`, whose reference count thus includes the handles that
/// the guest has destroyed but that are still in use.
#[derive(Default)]
pub struct Addresses(RwLock<Slab<Arc<Address>>>, Arc<()>);

impl Addresses {
    pub fn get(&self, number: u32) -> Option<Arc<Address>> {
        self.0.read().get(number.checked_sub(1)? as usize).cloned()
    }
}

pub struct AddressHandle {
    place: usize,
    address: Arc<Address>,
}

impl AddressHandle {
    pub fn new(pd: &Arc<Domain>, attr: &ibv_ah_attr) -> Result<Self, Errno> {
        let Addresses(listed, all) = &pd.0.context.addresses;
        if Arc::strong_count(all) > listed.read().len() + MOST_LINGERING {
            return Err(Errno::ENOMEM);
        }
        let address = Address::new(pd, attr)?;
        let place = listed.write().insert(address.clone());
        Ok(Self { place, address })
    }
}

impl Ah for AddressHandle {
    fn number(&self) -> u32 {
        self.place as u32 + 1
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        self.address.handle.context.addresses.0.write().remove(self.place);
    }
}
