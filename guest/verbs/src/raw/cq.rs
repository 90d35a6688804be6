//! Completion queues and their channels.

use alloc::sync::Arc;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::ports::{
    AttachNotifier, CreateCompChannel, CreateCq, CreateCqEx, DestroyCompChannel, DestroyCq,
    GetCqEvent, PollCq, PollCqExtended, ReqNotifyCq, ResizeCq,
};
use verbring_abi::verbs::{cq_flags, cq_init_mask, ibv_cq, ibv_cq_init_attr_ex, ibv_wc};
use zerocopy::FromBytes;

use super::{Context, Id};
use crate::direct::{Direct, Polled};
use crate::exits;
use crate::handle::Handle;
use crate::host::Mailbox;
use crate::lock::Lock;
use crate::rings::Completions;

/// A completion channel.
pub struct Channel(Arc<Handle>);

/// The completion queue to create.
#[derive(Default)]
#[non_exhaustive]
pub struct CqInit<'a> {
    /// The minimum capacity. The adapter may grant more.
    pub entries: u32,
    /// Where its events go.
    pub channel: Option<&'a Channel>,
    /// The `IBV_WC_EX_WITH_*` fields that [`Cq::poll_extended`] must report.
    pub fields: u64,
    /// Whether completions that do not fit may be dropped.
    pub ignore_overrun: bool,
}

/// A completion queue.
pub struct Cq(pub(crate) Arc<CqState>);

/// Fields drop in order, so the host lets go of the ring before it is freed.
pub(crate) struct CqState {
    pub handle: Handle,
    pub ring: Option<Lock<Completions>>,
    pub capacity: AtomicU32,
    _channel: Option<Arc<Handle>>,
}

impl Context {
    /// `ibv_create_comp_channel`.
    pub fn create_channel(&self) -> Result<Channel, Errno> {
        let channel = self.0.mailbox()?.create(CreateCompChannel { context: self.0.get() })?;
        Ok(Channel(Arc::new(
            self.0.child(channel, |mailbox, channel| mailbox.call(DestroyCompChannel { channel })),
        )))
    }

    /// `ibv_create_cq`, without a channel.
    pub fn create_cq(&self, entries: u32) -> Result<Cq, Errno> {
        self.create_cq_with(&CqInit { entries, ..CqInit::default() })
    }

    /// `ibv_create_cq_ex`.
    pub fn create_cq_with(&self, init: &CqInit) -> Result<Cq, Errno> {
        let context = self.0.get();
        let channel = self.0.optional(init.channel.map(|channel| &*channel.0))?;
        let mut mailbox = self.0.mailbox()?;
        let cq = if init.fields == 0 && !init.ignore_overrun {
            let cqe = init.entries as i32;
            mailbox.create(CreateCq { context, cqe, cq_context: 0, channel, comp_vector: 0 })
        } else {
            let init_attr = mailbox.put(&ibv_cq_init_attr_ex {
                cqe: init.entries,
                channel,
                wc_flags: init.fields,
                comp_mask: cq_init_mask::FLAGS,
                flags: if init.ignore_overrun { cq_flags::IGNORE_OVERRUN } else { 0 },
                ..Default::default()
            });
            mailbox.create(CreateCqEx { context, init_attr })
        }?;
        drop(mailbox);
        let handle = self.0.child(cq, |mailbox, cq| mailbox.call(DestroyCq { cq }));
        let capacity = handle.shown::<ibv_cq>().cqe as u32;
        let ring = handle.host.has_rings().then(|| Completions::attach(&handle, capacity));
        let ring = ring.transpose()?.map(Lock::new);
        let _channel = init.channel.map(|channel| channel.0.clone());
        Ok(Cq(Arc::new(CqState { handle, ring, capacity: capacity.into(), _channel })))
    }
}

impl Channel {
    /// Has the host count pending events in the notifier that `descriptor` names to the VMM: an
    /// eventfd, in the runner. From then on, take one from that count before taking each event.
    pub fn attach_notifier(&self, descriptor: i32) -> Result<(), Errno> {
        Errno::check(self.0.host.call(AttachNotifier { object: self.0.get(), descriptor })?)
    }

    /// `ibv_get_cq_event`, except that it never blocks. Returns the CQ of the oldest event, if any.
    pub fn take_event(&self) -> Result<Option<Id>, Errno> {
        let mut mailbox = self.0.mailbox()?;
        let cq_context = mailbox.reserve(8);
        Ok(mailbox.query(|cq| GetCqEvent { channel: self.0.get(), cq, cq_context }).ok().map(Id))
    }

    /// `ibv_destroy_comp_channel`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.destroy()
    }
}

impl Cq {
    /// The ID that identifies this CQ in events.
    pub fn id(&self) -> Id {
        Id(self.0.handle.get())
    }

    /// How many completions the queue holds.
    pub fn capacity(&self) -> u32 {
        self.0.capacity.load(Relaxed)
    }

    /// `ibv_poll_cq`: fills the start of `out`, and returns that part. An error is final.
    #[inline(always)]
    pub fn poll<'a>(&self, out: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a mut [ibv_wc], Errno> {
        self.fill(out, |mailbox, cq, num_entries, wc| mailbox.call(PollCq { cq, num_entries, wc }))
    }

    /// The same with the extended fields.
    #[inline(always)]
    pub fn poll_extended<'a>(
        &self,
        out: &'a mut [MaybeUninit<Completion>],
    ) -> Result<&'a mut [Completion], Errno> {
        self.fill(out, |mailbox, cq, num_entries, completions| {
            mailbox.call(PollCqExtended { cq, num_entries, completions })
        })
    }

    #[inline(always)]
    fn fill<'a, T: From<Completion> + FromBytes>(
        &self,
        out: &'a mut [MaybeUninit<T>],
        by_exit: fn(&mut Mailbox, u64, i32, u64) -> i32,
    ) -> Result<&'a mut [T], Errno> {
        let host = &self.0.handle.host;
        let found = self.0.ring.as_ref().and_then(
            #[inline(always)]
            |ring| {
                let mut completions = host.lock(ring);
                let found = completions.poll(host, out);
                match host.direct.as_ref().filter(|direct| found == Ok(0) && direct.is_in_use()) {
                    Some(direct) => self.poll_directly(direct, &mut completions, out),
                    None => (found != Ok(0) || !completions.has_lost_patience(host, None))
                        .then_some(found),
                }
            },
        );
        let count = found.unwrap_or_else(|| self.exit(out, by_exit))?;
        #[allow(unsafe_code)]
        // SAFETY: every way of polling returns the number of leading entries of `out` that it
        // wrote.
        Ok(unsafe { out[..count].assume_init_mut() })
    }

    /// Runs the direct path, which may make CQEs, and polls again. `None` asks for a wait exit.
    #[inline(never)]
    fn poll_directly<T: From<Completion>>(
        &self,
        direct: &Direct,
        completions: &mut Completions,
        out: &mut [MaybeUninit<T>],
    ) -> Option<Result<usize, Errno>> {
        let host = &self.0.handle.host;
        let progress = direct.progress(host, Polled(Some((&self.0, completions))));
        let found = if progress.served { completions.poll(host, out) } else { Ok(0) };
        let exits = found == Ok(0)
            && (progress.needs_exit || completions.has_lost_patience(host, progress.patience));
        (!exits).then_some(found)
    }

    /// Polls by exit, or makes the wait exit and polls the ring again.
    #[inline(never)]
    fn exit<T: From<Completion> + FromBytes>(
        &self,
        out: &mut [MaybeUninit<T>],
        by_exit: fn(&mut Mailbox, u64, i32, u64) -> i32,
    ) -> Result<usize, Errno> {
        let CqState { handle, ring, .. } = &*self.0;
        match (ring, handle.get()) {
            (_, 0) => Err(Errno::EINVAL),
            (None, cq) => exits::poll(&mut handle.mailbox()?, out, |mailbox, count, place| {
                by_exit(mailbox, cq, count, place)
            }),
            (Some(ring), _) => {
                handle.host.lend_thread();
                let host = &handle.host;
                let mut completions = handle.host.lock(ring);
                // Run the direct path now. Otherwise this poll could come back empty, and a program
                // that yields after an empty poll would pay for another exit.
                if let Some(direct) = host.direct.as_ref().filter(|direct| direct.is_in_use()) {
                    direct.progress(host, Polled(Some((&self.0, &mut completions))));
                }
                completions.poll(host, out)
            }
        }
    }

    /// `ibv_req_notify_cq`.
    pub fn notify(&self, solicited_only: bool) -> Result<(), Errno> {
        let CqState { handle, ring, .. } = &*self.0;
        let mut completions = ring.as_ref().map(|ring| handle.host.lock(ring));
        let flags = completions
            .as_mut()
            .map_or(solicited_only.into(), |ring| ring.arming_flags(solicited_only));
        Errno::check(handle.host.call(ReqNotifyCq { cq: handle.get(), solicited_only: flags })?)
    }

    /// `ibv_resize_cq`.
    pub fn resize(&self, entries: u32) -> Result<(), Errno> {
        let CqState { handle, ring, capacity, .. } = &*self.0;
        let resize = |entries: u32| {
            Errno::check(handle.host.call(ResizeCq { cq: handle.get(), cqe: entries as i32 })?)
        };
        let mut completions = ring.as_ref().map(|ring| handle.host.lock(ring));
        if let Some(completions) = completions.as_mut().filter(|_| entries < self.capacity()) {
            // Resizing to the same size changes nothing. But it makes the host
            // bring the ring up to date, so that the CQEs can be counted.
            resize(self.capacity())?;
            if completions.compact(None) > entries as usize {
                return Err(Errno::EINVAL);
            }
        }
        resize(entries)?;
        capacity.store(handle.shown::<ibv_cq>().cqe as u32, Relaxed);
        // If there is no memory for a larger ring, CQEs that do not fit wait in the adapter's CQ,
        // so none is lost.
        let _ = completions.map(|mut completions| completions.make_room(handle, self.capacity()));
        Ok(())
    }

    /// `ibv_destroy_cq`.
    pub fn destroy(&self) -> Result<(), Errno> {
        self.0.handle.destroy()
    }
}
