//! Checks the sizes of the queues that a guest asks for against its limits, before the adapter
//! allocates anything.

use verbring_abi::validate::Rules;
use verbring_abi::verbs::ibv_device_attr;
use verbring_abi::{Errno, Line};

use super::Handlers;
use crate::limits::{Charge, Limit};

/// The bytes of a queue whose entries take `slots` lines each.
pub(super) fn queue_bytes(depth: u32, slots: u32) -> u64 {
    u64::from(depth) * u64::from(slots) * size_of::<Line>() as u64
}

impl Handlers {
    /// Fails if `depth` is above the adapter's maximum. That is `EINVAL` and not `ENOMEM`, since
    /// freeing other objects would not help.
    pub(super) fn check_depth(
        &self,
        depth: u32,
        most: fn(ibv_device_attr) -> i32,
    ) -> Result<(), Errno> {
        let most = most(self.hca.query_device()?);
        // A maximum of zero means that the adapter lacks this kind of queue. Let it refuse the
        // creation itself.
        if most <= 0 || depth <= most as u32 { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// Checks request queues and charges their size to the guest's budget. Each is given as its
    /// depth, its most SGEs per request, and its rules.
    pub(super) fn charge_queues(
        &self,
        queues: &[(u32, u32, Rules)],
        deepest: fn(ibv_device_attr) -> i32,
    ) -> Result<Charge, Errno> {
        if queues.iter().any(|(_, sges, _)| u64::from(*sges) > self.budget.most(Limit::Sges)) {
            return Err(Errno::EINVAL);
        }
        self.check_depth(queues.iter().map(|(depth, ..)| *depth).max().unwrap_or(0), deepest)?;
        let bytes = queues.iter().map(|(depth, _, rules)| queue_bytes(*depth, rules.max_slots()));
        self.budget.charge(Limit::QueueBytes, bytes.sum())
    }

    /// Lowers the maxima in the adapter's attributes to the guest's limits.
    pub(super) fn within_limits(&self, mut attr: ibv_device_attr) -> ibv_device_attr {
        for (field, limit) in [
            (&mut attr.max_pd, Limit::ProtectionDomains),
            (&mut attr.max_mr, Limit::Regions),
            (&mut attr.max_mw, Limit::Windows),
            (&mut attr.max_cq, Limit::CompletionQueues),
            (&mut attr.max_qp, Limit::QueuePairs),
            (&mut attr.max_srq, Limit::SharedQueues),
            (&mut attr.max_ah, Limit::AddressHandles),
            (&mut attr.max_total_mcast_qp_attach, Limit::Attachments),
            (&mut attr.max_sge, Limit::Sges),
            (&mut attr.max_sge_rd, Limit::Sges),
            (&mut attr.max_srq_sge, Limit::Sges),
        ] {
            *field =
                self.budget.most(limit).try_into().map_or(*field, |most: i32| most.min(*field));
        }
        attr.max_mr_size = attr.max_mr_size.min(self.budget.most(Limit::RegisteredBytes));
        attr
    }
}
