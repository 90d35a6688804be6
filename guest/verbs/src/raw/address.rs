//! Address handles.

use verbring_abi::Errno;
use verbring_abi::ports::{CreateAh, DestroyAh, InitAhFromWc, ResolveEthL2FromGid};
use verbring_abi::verbs::{ibv_ah, ibv_ah_attr, ibv_grh, ibv_wc};

use super::{Context, Pd};
use crate::handle::Handle;

/// An address handle. It may be destroyed as soon as its requests are posted.
pub struct Ah {
    handle: Handle,
    number: u32,
}

impl Context {
    /// `ibv_init_ah_from_wc`. The GRH is used only if the completion's flags say that there is one.
    pub fn return_address(
        &self,
        port_num: u8,
        wc: &ibv_wc,
        header: &ibv_grh,
    ) -> Result<ibv_ah_attr, Errno> {
        let mut mailbox = self.0.mailbox()?;
        let wc = mailbox.put(wc);
        let grh = mailbox.put(header);
        mailbox.query(|attr| InitAhFromWc { context: self.0.get(), port_num, wc, grh, attr })
    }

    /// `ibv_resolve_eth_l2_from_gid`: the MAC address and the VLAN.
    pub fn resolve_ethernet(&self, address: &ibv_ah_attr) -> Result<([u8; 6], u16), Errno> {
        let mut mailbox = self.0.mailbox()?;
        let attr = mailbox.put(address);
        let context = self.0.get();
        let vlan =
            mailbox.query(|vid| ResolveEthL2FromGid { context, attr, eth_mac: [0; 6], vid })?;
        Ok((mailbox.block::<ResolveEthL2FromGid>().eth_mac, vlan))
    }
}

impl Pd {
    /// `ibv_create_ah`.
    pub fn create_ah(&self, address: &ibv_ah_attr) -> Result<Ah, Errno> {
        let mut mailbox = self.0.mailbox()?;
        let call = CreateAh { pd: self.0.get(), attr: mailbox.put(address) };
        let handle =
            self.0.child(mailbox.create(call)?, |mailbox, ah| mailbox.call(DestroyAh { ah }));
        Ok(Ah { number: handle.shown::<ibv_ah>().handle, handle })
    }
}

impl Ah {
    /// Its handle, which names it in a legacy block, and its number, which names it in a WQE.
    pub(crate) fn names(&self) -> (&Handle, u32) {
        (&self.handle, self.number)
    }

    /// `ibv_destroy_ah`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.handle.destroy()
    }
}
