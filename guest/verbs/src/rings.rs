//! The ring transport: posting WQEs and polling CQEs through rings that the host shares.

mod completions;
mod requests;
mod slots;
mod srq_slots;

use alloc::sync::Arc;

use verbring_abi::ports::{AttachRing, Attached};
use verbring_abi::ring::Ring;
use verbring_abi::{Errno, Held, Line};

use crate::handle::Handle;
pub(crate) use completions::Completions;
pub(crate) use requests::Requests;
pub(crate) use slots::{OrderedSlots, Slots};
pub(crate) use srq_slots::{SrqSlots, SrqWrIds};

/// How many slots to give a ring that must hold `needed` entries. A small ring gets up to eight
/// times as many, which keeps producer and consumer on different cache lines. Beyond about a
/// thousand slots that no longer matters.
fn slots_to_hold(needed: u32) -> Result<u32, Errno> {
    let roomy = needed.saturating_mul(8).min(1024);
    needed.max(roomy).checked_next_power_of_two().ok_or(Errno::ENOMEM)
}

/// Gives `queue` a new ring, which the caller must keep until the host has let go of it.
fn attach(queue: &Handle, kind: u32, slots: u32) -> Result<(Held<Ring>, Attached), Errno> {
    let lines = Ring::lines(slots).ok_or(Errno::ENOMEM)?;
    let memory = queue.host.allocate(lines * size_of::<Line>())?;
    let call = AttachRing { queue: queue.get(), address: memory.physical, slots, kind };
    let attached = queue.host.call(call)?;
    Errno::check(attached.errno)?;
    Ok((Arc::new(memory).lines().map(Ring::new), attached))
}
