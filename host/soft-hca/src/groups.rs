//! Multicast groups. An adapter binds a name in the abstract socket namespace for each group in
//! which it has members. A sender finds those adapters in the kernel's list of sockets, and a
//! membership ends with its process.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Once;

use rustix::process::geteuid;
use verbring_abi::Errno;
use verbring_abi::verbs::ibv_gid;

use crate::attributes::MAX_GROUPS;
use crate::fabric;
use crate::numbers::refuse;
use crate::port::is_multicast;

pub const LIDS: RangeInclusive<u16> = 0xc000..=0xfffe;
/// The queue pair number that datagrams to a group carry.
pub const EVERY_QP: u32 = 0xff_ffff;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Group([u8; 16], u16);

impl Group {
    /// The Ethernet ports that have raw-packet queues. No program can name this group.
    pub const SWITCH: Self = Self([0; 16], 0);

    pub fn new(gid: ibv_gid, lid: u16) -> Option<Self> {
        (is_multicast(gid) && LIDS.contains(&lid)).then_some(Self(gid.raw, lid))
    }

    /// The prefix of each member adapter's socket name. The adapter's LID follows it.
    fn prefix(self) -> String {
        let gid = u128::from_be_bytes(self.0);
        format!("verbring-group-{}-{gid:x}-{:x}-", geteuid().as_raw(), self.1)
    }

    /// Advertises the adapter `lid` as a member, until the returned socket is closed.
    pub fn beacon(self, lid: u16) -> Result<OwnedFd, Errno> {
        fabric::beacon(&format!("{}{lid}", self.prefix())).map_err(fabric::errno)
    }

    /// The LIDs of the adapters that have members.
    pub fn adapters(self) -> Vec<u16> {
        static WARNING: Once = Once::new();
        let names = fabric::names_after(&self.prefix()).inspect_err(|error| {
            WARNING.call_once(|| tracing::warn!("cannot list multicast members: {error}"));
        });
        let mut lids: Vec<u16> =
            names.iter().flatten().filter_map(|lid| lid.parse().ok()).collect();
        // The list may repeat a line when it changes while it is read.
        lids.sort_unstable();
        lids.dedup();
        lids
    }
}

/// This adapter's queue pairs in each group.
#[derive(Default)]
pub struct Groups {
    members: HashMap<Group, (Vec<u32>, OwnedFd)>,
    warned: bool,
}

impl Groups {
    pub fn join(&mut self, group: Group, own_lid: u16, qp: u32) -> Result<(), Errno> {
        let full = self.members.len() == MAX_GROUPS;
        match self.members.entry(group) {
            Entry::Occupied(mut known) => known.get_mut().0.push(qp),
            Entry::Vacant(_) if full => {
                return Err(refuse("multicast-groups", MAX_GROUPS as u32, &mut self.warned));
            }
            Entry::Vacant(place) => _ = place.insert((vec![qp], group.beacon(own_lid)?)),
        }
        Ok(())
    }

    /// Takes a queue pair out of one group, or out of all.
    pub fn leave(&mut self, group: Option<Group>, qp: u32) {
        self.members.retain(|known, (members, _)| {
            members.retain(|member| *member != qp || group.is_some_and(|group| group != *known));
            !members.is_empty()
        });
    }

    pub fn members(&self, group: Group) -> Vec<u32> {
        self.members.get(&group).map(|(members, _)| members.clone()).unwrap_or_default()
    }
}
