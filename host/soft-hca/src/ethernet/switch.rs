//! The switch between a user's Ethernet ports. It has no process of its own: each port lists the
//! others, learns where addresses are, and decides where its own frames go.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use verbring_abi::Errno;

use super::Origin;
use super::headers::is_multicast;
use crate::adapter::Adapter;
use crate::groups::Group;
use crate::port::{Mac, owner_of};

/// A full table is emptied, and frames are flooded until it has filled again.
const MAX_LEARNT: usize = 4096;

#[derive(Default)]
pub struct Switch {
    /// Advertises this port to the others. Present from its first raw-packet queue on.
    beacon: Option<OwnedFd>,
    /// The LIDs of the other ports, in order.
    others: Vec<u16>,
    /// The segment's `changes` counter when `others` was last listed.
    listed_at: Option<u32>,
    /// The port that each source MAC address was last seen on. Ports' own addresses are left out.
    learnt: HashMap<Mac, u16>,
}

impl Switch {
    /// Joins the switch. Once this returns, the other ports' frames come here too.
    pub fn plug_in(&mut self, adapter: &Adapter) -> Result<(), Errno> {
        if self.beacon.is_some() {
            return Ok(());
        }
        // Advertise first and list second, so that if two ports join at once, at least one sees the
        // other.
        self.beacon = Some(Group::SWITCH.beacon(adapter.port.lid)?);
        self.list_others(adapter);
        for lid in &self.others {
            if let Some(peer) = adapter.fabric.peer(&adapter.node, *lid) {
                // Pairs with the acquire in `list_others`, which then finds the beacon.
                peer.node.segment.header.changes.fetch_add(1, Release);
            }
        }
        Ok(())
    }

    /// Lists the ports again if one may have joined.
    fn list_others(&mut self, adapter: &Adapter) {
        let changes = Some(adapter.node.segment.header.changes.load(Acquire));
        if self.listed_at != changes {
            self.listed_at = changes;
            let mut others = Group::SWITCH.adapters();
            others.retain(|lid| *lid != adapter.port.lid);
            if others != self.others {
                self.others = others;
                // A new port may have taken over an address.
                self.learnt.clear();
            }
        }
    }

    /// Notes that a frame from `source` has come from the port `lid`.
    pub fn learn(&mut self, adapter: &Adapter, source: Mac, lid: u16) {
        if is_multicast(source) || owner_of(source).is_some() {
            return;
        }
        self.list_others(adapter);
        if self.learnt.len() == MAX_LEARNT {
            self.learnt.clear();
        }
        self.learnt.insert(source, lid);
    }

    /// Forgets a port that has ended.
    pub fn forget(&mut self, lid: u16) {
        self.others.retain(|other| *other != lid);
        self.learnt.retain(|_, other| *other != lid);
    }

    /// Sets `ports` to the LIDs of the other ports that get a frame sent from the protection domain
    /// `pd`. Returns how this port's own rules are to treat the frame.
    pub fn route(
        &mut self,
        adapter: &Adapter,
        pd: u32,
        [destination, source]: [Mac; 2],
        ports: &mut Vec<u16>,
    ) -> Origin {
        self.list_others(adapter);
        if !self.learnt.is_empty() {
            // The address may have moved here.
            self.learnt.remove(&source);
        }
        ports.clear();
        match owner_of(destination).or_else(|| self.learnt.get(&destination).copied()) {
            Some(lid) if lid == adapter.port.lid => Origin::Wire,
            Some(lid) => {
                if self.others.binary_search(&lid).is_ok() {
                    ports.push(lid);
                }
                Origin::Leaving
            }
            None => {
                ports.extend(&self.others);
                Origin::Flooding { pd }
            }
        }
    }
}
