//! Argument blocks. To call a verb, the guest writes the address of such a block to a port. The
//! host copies the arguments out once, runs the handler, and stores the result right after them.

use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};

use verbring_abi::Errno;
use verbring_abi::ports::{Call, ResolveEthL2FromGid, WANT_ERRNO};
use zerocopy::{FromZeros, IntoBytes};

use super::{Handlers, trace};
use crate::memory::Physical;

/// A handler that can fail.
pub(super) trait Handler<C, T>: FnOnce(&Handlers, C) -> Result<T, Errno> {}
impl<C, T, F: FnOnce(&Handlers, C) -> Result<T, Errno>> Handler<C, T> for F {}

/// One call's argument block. Each public method runs a handler and stores its outcome in one of
/// the conventions of C verbs: an error number, -1, a null pointer and so on. A method itself fails
/// only if the block cannot be read or written.
pub(super) struct Block<'a> {
    pub handlers: &'a Handlers,
    pub address: u64,
}

impl Block<'_> {
    fn result_of<C>(&self) -> Physical {
        Physical(self.address + size_of::<C>() as u64)
    }

    pub fn value<C: Call>(
        &self,
        handler: impl FnOnce(&Handlers, C) -> C::Result,
    ) -> Result<(), Errno> {
        self.serve(|handlers, call| (handler(handlers, call), None))
    }

    /// `handler` gives the result to store, and the error that this stands for, if any.
    fn serve<C: Call>(
        &self,
        handler: impl FnOnce(&Handlers, C) -> (C::Result, Option<Errno>),
    ) -> Result<(), Errno> {
        let memory = &self.handlers.memory;
        // A verb whose result has nowhere to go must not take effect.
        memory.check(Physical(self.address), size_of::<C>() + size_of::<C::Result>())?;
        let call: C = memory.read(Physical(self.address))?;
        let (result, error) = handler(self.handlers, call);
        if trace::is_enabled() {
            trace::log(memory, C::VERB, call.as_bytes(), result.as_bytes(), error);
        }
        memory.write(self.result_of::<C>(), &result)
    }

    fn fallible<C: Call, T>(
        &self,
        handler: impl Handler<C, T>,
        report: impl FnOnce(Result<T, Errno>) -> C::Result,
    ) -> Result<(), Errno> {
        self.serve(|handlers, call| {
            let outcome = catch_unwind(AssertUnwindSafe(|| handler(handlers, call)));
            let outcome = outcome.unwrap_or_else(|_| Err(handlers.survive_panic()));
            let error = outcome.as_ref().err().copied();
            if let Some(errno) = error {
                tracing::debug!(verb = C::VERB.name(), %errno, "refused");
            }
            (report(outcome), error)
        })
    }

    /// For a verb that has no way of reporting failure.
    pub fn or_zero<C: Call>(&self, handler: impl Handler<C, C::Result>) -> Result<(), Errno> {
        self.fallible(handler, |outcome| outcome.unwrap_or_else(|_| C::Result::new_zeroed()))
    }

    pub fn errno<C: Call<Result = i32>>(&self, handler: impl Handler<C, ()>) -> Result<(), Errno> {
        self.fallible(handler, Errno::code)
    }

    pub fn minus_one<C: Call<Result = i32>>(
        &self,
        handler: impl Handler<C, ()>,
    ) -> Result<(), Errno> {
        self.fallible(handler, |outcome| outcome.map_or(-1, |()| 0))
    }

    pub fn pointer<C: Call<Result = u64>>(
        &self,
        handler: impl Handler<C, u64>,
    ) -> Result<(), Errno> {
        let wants_errno = self.handlers.memory.read(self.result_of::<C>()) == Ok(WANT_ERRNO);
        let failure = |errno: Errno| if wants_errno { -i64::from(errno.0) as u64 } else { 0 };
        self.fallible(handler, |outcome| outcome.unwrap_or_else(failure))
    }

    /// For `ibv_resolve_eth_l2_from_gid`, the only verb that returns a value, the MAC address, in
    /// one of the block's argument fields.
    pub fn mac(&self, handler: impl Handler<ResolveEthL2FromGid, [u8; 6]>) -> Result<(), Errno> {
        let place = Physical(self.address + offset_of!(ResolveEthL2FromGid, eth_mac) as u64);
        self.errno(|handlers: &Handlers, call| {
            handlers.memory.write(place, &handler(handlers, call)?)
        })
    }
}
