//! CQs on a real adapter. Polling turns each cookie back into its `wr_id`, and drops completions of
//! queues that are gone. This module also decides whether a new completion wakes a worker or raises
//! a completion event for the guest.

mod interrupts;
mod overrun;
mod source;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use parking_lot::Mutex;
use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{event_type, ibv_cq, ibv_wc, wc_status};
use verbring_abi::wr_ids::tag_of;
use verbring_host::hca::{Batch, Cq, CqSpec, Events};

use crate::context::Context;
use crate::events::{Listed, Listener, Subject};
use crate::library::Object;
use crate::qp::Status;
use crate::wr_ids::{SrqWrIdTable, WrIdTable};
use interrupts::Interrupts;
use source::Source;

/// The most orphans that a CQ holds. An orphan is a completion that only frees the SRQ slot of a
/// receive whose queue pair is gone. They pile up only if the guest has no use for them.
const MAX_ORPHANS: usize = 1 << 20;

/// A queue whose requests complete here.
pub enum Member {
    Own(Arc<WrIdTable>, Option<Arc<Status>>),
    /// An SRQ, with the number of its queue pairs that complete receives on this CQ.
    Shared(Arc<SrqWrIdTable>, usize),
}

/// The part of a CQ that the event listener and queue pairs use without taking the CQ's lock.
#[derive(Default)]
pub struct Alert {
    waker: Mutex<Option<Waker>>,
    has_waker: AtomicBool,
    overrun: AtomicBool,
    /// Some queue pair may have receives that its provider will never flush.
    has_stranded: AtomicBool,
    /// The CQ is on the list of those that the listener polls.
    listed: AtomicBool,
    queue: OnceLock<Weak<CompletionQueue>>,
    events: Events,
}

impl Alert {
    /// Has the next poll flush the receives of failed queue pairs.
    pub fn flush_stranded(&self) {
        self.has_stranded.store(true, SeqCst);
        self.wake();
    }

    /// Has the listener poll the queue, at least once.
    pub fn poll_soon(&self, listener: &Listener) {
        if !self.listed.swap(true, SeqCst) {
            listener.poll_meanwhile(self.queue.get().cloned().unwrap_or_default());
        }
    }

    /// Has the worker that armed the queue poll it again.
    #[inline]
    pub fn wake(&self) {
        // Pairs with the store in `wake_for_next`, after which the worker polls the CQ again. So
        // either we see its waker, or it sees what our caller has just changed.
        if self.has_waker.load(SeqCst) && self.has_waker.swap(false, SeqCst) {
            let Some(waker) = self.waker.lock().take() else { return };
            waker.wake();
        }
    }
}

impl Subject for Alert {
    fn report(&self, event_type: u32) {
        let repeated = event_type == event_type::CQ_ERR && self.overrun.swap(true, SeqCst);
        self.wake();
        if !repeated {
            self.events.raise(event_type);
        }
    }
}

pub struct CompletionQueue {
    _listed: Listed,
    pub alert: Arc<Alert>,
    context: Arc<Context>,
    pub raw: Object<ibv_cq>,
    state: Mutex<State>,
}

struct State {
    members: BTreeMap<u32, Member>,
    source: Source,
    /// Taken from the adapter and not yet polled, still with their cookies.
    held: VecDeque<Completion>,
    /// How many entries of `held` a completion event has announced. A poll that takes from `held`
    /// resets this, so that the entries it leaves behind are announced again.
    announced: usize,
    /// The `wr_id`s of shared receives whose queue pair is gone.
    orphans: VecDeque<u64>,
    /// Set while a guest that polls by exit has the CQ armed: its channel, and `solicited_only`.
    notice: Option<(Events, bool)>,
    flushed: bool,
    interrupts: Interrupts,
}

impl State {
    /// Moves every completion from the adapter to `held`. The loop ends, because no request is
    /// retired meanwhile, so the queues cannot be refilled without bound.
    fn collect(&mut self) {
        // Find the failed queues before polling, so that whatever the adapter completed before the
        // failure comes before the flush completions.
        let has_stranded = self.source.alert.has_stranded.swap(false, SeqCst);
        let stranded = if has_stranded { self.stranded() } else { Vec::new() };
        let mut buffer = [Completion::default(); Batch::CAPACITY];
        while let count @ 1.. = self.source.poll(&mut buffer) {
            self.held.extend(&buffer[..count]);
        }
        stranded.iter().for_each(|wr_ids| flush(wr_ids, &mut self.held));
        if self.source.is_gone() && !std::mem::replace(&mut self.flushed, true) {
            for member in self.members.values() {
                if let Member::Own(wr_ids, _) = member {
                    flush(wr_ids, &mut self.held);
                }
            }
        }
        self.announce();
    }

    /// The receive queues of the queue pairs that are in the error state.
    #[cold]
    fn stranded(&self) -> Vec<Arc<WrIdTable>> {
        let mut tables = Vec::new();
        for member in self.members.values() {
            if let Member::Own(wr_ids, Some(status)) = member
                && wr_ids.is_for_receives
                && status.is_in_error()
            {
                tables.push(wr_ids.clone());
            }
        }
        tables
    }

    /// Raises the event of a guest that polls by exit, if it is due.
    fn announce(&mut self) {
        let mut news = self.held.range(self.announced..);
        let urgent = |entry: &Completion| entry.solicited != 0 || !succeeded(entry);
        let due = |(_, only): &mut (Events, bool)| {
            news.any(|entry| !*only || urgent(entry))
                || self.interrupts.solicited
                || self.source.has_ended
        };
        if let Some((channel, _)) = self.notice.take_if(due) {
            self.announced = self.held.len();
            channel.raise(0);
        }
    }

    /// Replaces each cookie with its `wr_id`. Moves the entries whose request was outstanding to
    /// the front, and returns their number. The others are to be dropped.
    #[inline]
    fn retire(&self, entries: &mut [Completion]) -> usize {
        let mut kept = 0;
        let mut latest = None;
        for index in 0..entries.len() {
            let cookie = entries[index].wc.wr_id;
            let succeeded = succeeded(&entries[index]);
            let tag = tag_of(cookie);
            let known = latest.filter(|(latest_tag, _)| *latest_tag == tag);
            latest = known.or_else(|| Some((tag, self.members.get(&tag)?)));
            let wr_id = latest.and_then(|(_, member)| match member {
                Member::Shared(wr_ids, _) => wr_ids.retire(cookie),
                Member::Own(wr_ids, status) => {
                    if !succeeded && let Some(status) = status {
                        status.note_failure();
                    }
                    wr_ids.retire(cookie, succeeded)
                }
            });
            if let Some(wr_id) = wr_id {
                entries[index].wc.wr_id = wr_id;
                entries.swap(kept, index);
                kept += 1;
            }
        }
        kept
    }

    /// Moves orphans, and then held entries, to `out`.
    #[cold]
    fn take_held(&mut self, out: &mut [Completion]) -> usize {
        let mut count = self.orphans.len().min(out.len());
        for (place, wr_id) in out.iter_mut().zip(self.orphans.drain(..count)) {
            *place = ibv_wc { wr_id, ..ibv_wc::default() }.into();
        }
        while count < out.len() {
            let Some(entry) = self.held.pop_front() else { break };
            out[count] = entry;
            self.announced = 0;
            let kept = self.retire(&mut out[count..=count]);
            // A dropped entry's solicited flag may have been set on behalf of another queue pair's
            // receive, so keep it.
            self.interrupts.solicited |= kept == 0 && entry.solicited != 0;
            count += kept;
        }
        count
    }
}

/// Appends a flush completion for every outstanding request. If a request already has a real
/// completion, that one retires it first, and the flush completion is then dropped.
#[cold]
fn flush(wr_ids: &WrIdTable, held: &mut VecDeque<Completion>) {
    let status = wc_status::WR_FLUSH_ERR;
    let qp_num = wr_ids.number;
    let flushed = |wr_id| ibv_wc { wr_id, status, qp_num, ..ibv_wc::default() };
    held.extend(wr_ids.give_up().map(flushed).map(Completion::from));
}

#[inline]
fn succeeded(entry: &Completion) -> bool {
    entry.wc.status == wc_status::SUCCESS
}

impl CompletionQueue {
    pub fn new(context: &Arc<Context>, spec: &CqSpec) -> Result<Arc<Self>, Errno> {
        let alert = Arc::new(Alert { events: spec.events.clone(), ..Alert::default() });
        let source = Source::new(context, spec, alert.clone())?;
        let raw = source.queue.raw;
        let state = State {
            members: BTreeMap::new(),
            source,
            held: VecDeque::new(),
            announced: 0,
            orphans: VecDeque::new(),
            notice: None,
            flushed: false,
            interrupts: Interrupts::default(),
        };
        let queue = Arc::new(Self {
            _listed: Listed::new(context, raw, alert.clone()),
            alert,
            context: context.clone(),
            raw,
            state: Mutex::new(state),
        });
        queue.alert.queue.get_or_init(|| Arc::downgrade(&queue));
        context.listener.queues.lock().insert(raw.address(), Arc::downgrade(&queue));
        queue.select(&mut queue.state.lock(), spec.has_channel);
        Ok(queue)
    }

    pub fn admit(&self, member: Member) {
        let tag = match &member {
            Member::Own(wr_ids, _) => wr_ids.tag,
            Member::Shared(wr_ids, _) => wr_ids.tag,
        };
        let mut state = self.state.lock();
        if let Member::Shared(_, users) = state.members.entry(tag).or_insert(member) {
            *users += 1;
        }
    }

    /// Undoes one [`CompletionQueue::admit`]. Once a member is removed, its completions are
    /// dropped.
    pub fn dismiss(&self, tag: u32) {
        let members = &mut self.state.lock().members;
        match members.get_mut(&tag) {
            Some(Member::Shared(_, users @ 2..)) => *users -= 1,
            _ => drop(members.remove(&tag)),
        }
    }

    /// Drops the completions of removed members, so that they take no room. The completions of SRQ
    /// receives on queue pair number `gone` become orphans.
    pub fn purge(&self, gone: Option<u32>) {
        let state = &mut *self.state.lock();
        state.collect();
        let State { members, held, announced, orphans, interrupts, .. } = state;
        let mut kept = 0;
        held.retain(|entry| {
            let keep = match members.get(&tag_of(entry.wc.wr_id)) {
                Some(Member::Shared(wr_ids, _)) if Some(entry.wc.qp_num) == gone => {
                    let wr_id = wr_ids.retire(entry.wc.wr_id);
                    orphans.extend(wr_id.filter(|_| orphans.len() < MAX_ORPHANS));
                    false
                }
                member => member.is_some(),
            };
            // A dropped entry's solicited flag may have been set on behalf of another queue pair's
            // receive, so keep it.
            interrupts.solicited |= !keep && entry.solicited != 0;
            kept += usize::from(keep);
            *announced -= usize::from(!keep && kept < *announced);
            keep
        });
        self.alert.wake();
    }
}

impl Cq for CompletionQueue {
    fn capacity(&self) -> u32 {
        self.state.lock().source.capacity()
    }

    #[inline]
    fn poll(&self, out: &mut [Completion]) -> Result<usize, Errno> {
        let state = &mut *self.state.lock();
        if state.notice.is_some() || state.source.is_gone() || self.alert.has_stranded.load(SeqCst)
        {
            state.collect();
        }
        let waiting = !(state.held.is_empty() && state.orphans.is_empty());
        let mut count = if waiting { state.take_held(out) } else { 0 };
        // While the CQ is armed, new completions must go through `collect`, which raises the event.
        while count < out.len() && state.notice.is_none() {
            let room = &mut out[count..];
            let found = state.source.poll(room);
            count += state.retire(&mut room[..found]);
            if found < room.len() {
                break;
            }
        }
        let unflushed = state.source.is_gone() && !state.flushed;
        let spent = count == 0 && state.held.is_empty() && state.source.has_ended && !unflushed;
        if spent { Err(Errno::EIO) } else { Ok(count) }
    }

    fn arm(&self, waker: &Waker) {
        self.wake_for_next(waker);
    }

    fn expect_events(&self, solicited_only: bool) {
        if solicited_only {
            // Handle pending interrupts first, so that one for a completion that the guest has
            // already polled does not count for this arming.
            self.context.listener.attend();
        }
        self.select(&mut self.state.lock(), solicited_only);
    }

    fn take_solicited(&self) -> bool {
        std::mem::take(&mut self.state.lock().interrupts.solicited)
    }

    fn notify(&self, solicited_only: bool, channel: &Events) -> Result<(), Errno> {
        if solicited_only {
            self.context.listener.attend();
        }
        let state = &mut *self.state.lock();
        let only = solicited_only && state.notice.as_ref().is_none_or(|(_, only)| *only);
        state.interrupts.solicited = false;
        self.select(state, only);
        state.notice = Some((channel.clone(), only));
        self.watch(state);
        Ok(())
    }

    fn resize(&self, entries: u32) -> Result<(), Errno> {
        let state = &mut *self.state.lock();
        state.collect();
        self.alert.wake();
        if state.held.len() > entries as usize {
            return Err(Errno::EINVAL);
        }
        state.source.resize(entries)
    }
}
