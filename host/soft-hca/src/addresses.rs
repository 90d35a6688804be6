//! Address handles.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::{ibv_ah_attr, ibv_global_route};
use verbring_host::hca::Ah;

use crate::adapter::Adapter;

#[derive(Clone, Copy)]
pub struct Address {
    pub pd: u32,
    pub lid: u16,
    pub sl: u8,
    pub route: Option<ibv_global_route>,
}

pub struct Handle {
    adapter: Arc<Adapter>,
    number: u32,
}

impl Handle {
    pub fn new(adapter: &Arc<Adapter>, pd: u32, attr: &ibv_ah_attr) -> Result<Self, Errno> {
        let lid = adapter.port.destination(attr)?;
        let route = (attr.is_global != 0).then_some(attr.grh);
        let address = Address { pd, lid, sl: attr.sl & 0xf, route };
        let number = adapter.addresses.write().insert(|_| address)?.0;
        Ok(Self { adapter: adapter.clone(), number })
    }
}

impl Ah for Handle {
    fn number(&self) -> u32 {
        self.number
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.adapter.addresses.write().remove(self.number);
    }
}
