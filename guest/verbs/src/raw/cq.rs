//! Completion queues.

use alloc::sync::Arc;
use core::mem::MaybeUninit;

use spin::mutex::SpinMutex;
use verbring_abi::Errno;
use verbring_abi::ports::{CreateCq, DestroyCq};
use verbring_abi::verbs::{ibv_cq, ibv_wc};

use super::Context;
use crate::exits;
use crate::handle::Handle;
use crate::rings::Completions;

/// A completion queue.
pub struct Cq(pub(super) Arc<Queue>);

/// Fields drop in order, so the host lets go of the ring before it is freed.
pub(super) struct Queue {
    pub handle: Handle,
    pub ring: Option<SpinMutex<Completions>>,
    capacity: u32,
}

impl Context {
    /// `ibv_create_cq`.
    pub fn create_cq(&self, entries: u32) -> Result<Cq, Errno> {
        let (context, cqe) = (self.0.get(), entries.try_into().map_err(|_| Errno::EINVAL)?);
        let call = CreateCq { context, cqe, cq_context: 0, channel: 0, comp_vector: 0 };
        let cq = self.0.mailbox()?.create(call)?;
        let handle = self.0.child(cq, |mailbox, cq| mailbox.call(DestroyCq { cq }));
        let capacity = handle.shown::<ibv_cq>().cqe as u32;
        let ring = handle.link.has_rings().then(|| Completions::attach(&handle, capacity));
        Ok(Cq(Arc::new(Queue { ring: ring.transpose()?.map(SpinMutex::new), handle, capacity })))
    }
}

impl Cq {
    /// How many completions the queue holds.
    pub fn capacity(&self) -> u32 {
        self.0.capacity
    }

    /// `ibv_poll_cq`: fills the start of `out`, and returns that part. An error is final.
    #[inline(always)]
    pub fn poll<'a>(&self, out: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a mut [ibv_wc], Errno> {
        let count = self.fill(out)?;
        let filled = core::ptr::from_mut(&mut out[..count]) as *mut [ibv_wc];
        #[allow(unsafe_code)]
        // SAFETY: `fill` initialised that many.
        Ok(unsafe { &mut *filled })
    }

    #[inline(always)]
    fn fill(&self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, Errno> {
        let Queue { handle, ring, .. } = &*self.0;
        let Some(ring) = ring else { return exits::poll(handle, out) };
        let mut completions = handle.link.lock(ring);
        match completions.poll(&handle.link, out) {
            Ok(0) if completions.has_lost_patience(&handle.link) => {
                drop(completions);
                self.wait(ring, out)
            }
            outcome => outcome,
        }
    }

    #[cold]
    fn wait(
        &self,
        ring: &SpinMutex<Completions>,
        out: &mut [MaybeUninit<ibv_wc>],
    ) -> Result<usize, Errno> {
        let link = &self.0.handle.link;
        if self.0.handle.get() == 0 {
            return Err(Errno::EINVAL);
        }
        link.lend_thread();
        link.lock(ring).poll(link, out)
    }

    /// `ibv_destroy_cq`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.handle.destroy()
    }
}
