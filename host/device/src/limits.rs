//! The limits on one guest's resources, and the accounting of what it uses.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_SGE;

use crate::log::Rarely;

macro_rules! limits {
    ($($(#[$doc:meta])* $limit:ident $name:literal = $default:expr;)*) => {
        /// Something that a guest may have only so much of.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Limit { $($(#[$doc])* $limit),* }

        impl Limit {
            /// Every limit.
            pub const ALL: &[Self] = &[$(Self::$limit),*];

            /// Its name in logs and on the command line.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$limit => $name),* }
            }
        }

        impl Default for Limits {
            fn default() -> Self {
                Self([$($default),*])
            }
        }
    };
}

limits! {
    /// Open contexts. Each may hold a descriptor of the host's, as may a channel or an XRC domain.
    Contexts "contexts" = 1 << 12;
    /// Completion channels, and event channels of the connection manager.
    Channels "channels" = 1 << 16;
    /// XRC domains.
    XrcDomains "xrcds" = 1 << 12;
    /// Protection domains.
    ProtectionDomains "pds" = 1 << 16;
    /// Memory regions.
    Regions "mrs" = 1 << 18;
    /// Memory windows.
    Windows "mws" = 1 << 18;
    /// Completion queues.
    CompletionQueues "cqs" = 1 << 16;
    /// Queue pairs.
    QueuePairs "qps" = 1 << 17;
    /// Shared receive queues.
    SharedQueues "srqs" = 1 << 14;
    /// Address handles.
    AddressHandles "ahs" = 1 << 18;
    /// Multicast attachments.
    Attachments "attachments" = 1 << 16;
    /// Work queues.
    WorkQueues "wqs" = 1 << 14;
    /// Indirection tables.
    IndirectionTables "tables" = 1 << 8;
    /// Flow rules.
    Flows "flows" = 1 << 14;
    /// Device lists, and the devices in them.
    DeviceLists "lists" = 1 << 16;
    /// Bytes in all regions.
    RegisteredBytes "registered-bytes" = 1 << 40;
    /// Physically contiguous pieces in all regions.
    Extents "extents" = 1 << 20;
    /// Bytes in all rings and boards.
    RingBytes "ring-bytes" = 1 << 34;
    /// Bytes that all queues take in the adapter when they are full.
    QueueBytes "queue-bytes" = 1 << 34;
    /// SGEs in one work request. A value above 32 has no effect.
    Sges "sges" = MAX_SGE as u64;
    /// Requests in one list that is posted through a port.
    ListLength "list-length" = 1 << 16;
    /// Events that wait to be fetched.
    Events "events" = 1 << 18;
    /// Identifiers of the connection manager, and their multicast groups.
    CmIdentifiers "cm-ids" = 1 << 16;
    /// Connection requests that wait to be fetched. Further ones are rejected.
    CmRequests "cm-requests" = 1 << 12;
    /// The connection manager's other events that wait. At the limit the guest can ask for no more.
    CmEvents "cm-events" = 1 << 17;
}

/// A value for each [`Limit`]. Index it with a `Limit`. The adapter's own limits apply as well.
#[derive(Clone, Debug)]
pub struct Limits([u64; Limit::ALL.len()]);

impl Index<Limit> for Limits {
    type Output = u64;

    fn index(&self, limit: Limit) -> &u64 {
        &self.0[limit as usize]
    }
}

impl IndexMut<Limit> for Limits {
    fn index_mut(&mut self, limit: Limit) -> &mut u64 {
        &mut self.0[limit as usize]
    }
}

/// One guest's limits, and how much of each it uses.
#[derive(Clone)]
pub(crate) struct Budget(Arc<(Limits, [(AtomicU64, Rarely); Limit::ALL.len()])>);

impl Budget {
    pub fn new(mut limits: Limits) -> Self {
        limits[Limit::Sges] = limits[Limit::Sges].min(MAX_SGE.into());
        Self(Arc::new((limits, std::array::from_fn(|_| Default::default()))))
    }

    pub fn most(&self, limit: Limit) -> u64 {
        self.0.0[limit]
    }

    fn used(&self, limit: Limit) -> &AtomicU64 {
        &self.0.1[limit as usize].0
    }

    /// Logs that the guest has run into `limit`, and returns what to tell it.
    pub fn refuse(&self, limit: Limit) -> Errno {
        if let Some(times) = self.0.1[limit as usize].1.count() {
            let name = limit.name();
            let most = self.most(limit);
            tracing::warn!(times, "the guest asked for more than its limit, {name}={most}");
        }
        Errno::ENOMEM
    }

    /// Sets `amount` aside until the result is dropped.
    pub fn charge(&self, limit: Limit, amount: u64) -> Result<Charge, Errno> {
        let mut charge = self.overdraw(limit, 0);
        charge.change_to(amount).map(|()| charge)
    }

    /// Like `charge`, but succeeds even past the limit. It is for things that can no longer be
    /// refused.
    pub fn overdraw(&self, limit: Limit, amount: u64) -> Charge {
        self.used(limit).fetch_add(amount, Relaxed);
        Charge { budget: self.clone(), limit, amount }
    }
}

pub(crate) struct Charge {
    budget: Budget,
    limit: Limit,
    amount: u64,
}

impl Charge {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    pub fn change_to(&mut self, amount: u64) -> Result<(), Errno> {
        let Self { budget, limit, amount: old } = self;
        let allowed = |total: &u64| *total <= budget.most(*limit) || amount <= *old;
        let change = |used: u64| (used - *old).checked_add(amount).filter(allowed);
        let changed = budget.used(*limit).fetch_update(Relaxed, Relaxed, change);
        changed.map(|_| *old = amount).map_err(|_| budget.refuse(*limit))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used(self.limit).fetch_sub(self.amount, Relaxed);
    }
}
