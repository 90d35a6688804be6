//! The adapter's side of the direct path: it *links* a peer by handing the guest the two inboxes
//! between them, and takes over when the guest cannot or does not serve those.
//!
//! While the guest polls, the host leaves the linked inboxes to it. The host checks them only when
//! the guest *calls* by setting a flag, when a peer's host *urges* it, and on a periodic tick. A
//! guest that has stopped polling is *away*: its peers are told so, and the host does everything.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use verbring_abi::direct::Control;
use verbring_abi::{Errno, Held};
use verbring_host::hca::{DirectPath, PeerOffer};

use super::State;
use crate::adapter::Adapter;
use crate::fabric::incoming::Incoming;
use crate::fabric::segment::InboxArea;
use crate::port::Port;

/// How often the host checks that the guest still polls. The tick guarantees progress even if no
/// call or urge comes. It is long because each wake-up of a worker costs a guest on the same core
/// tens of microseconds.
const TICK: Duration = Duration::from_millis(10);

pub struct Watch {
    control: Held<Control>,
    links: usize,
    away: bool,
    next_tick: Instant,
    polled_since_tick: bool,
    /// A peer has urged the host, and the guest has not polled since.
    urged_in_vain: bool,
}

impl Watch {
    pub fn is_called(&self) -> bool {
        self.control.call().is_set()
    }

    /// Sets the call flag as the guest would, so that the host checks the linked inboxes too.
    fn call(&self) {
        self.control.call().set(true);
    }

    /// Clears the call flag, and returns whether it was set.
    pub fn answer_call(&self) -> bool {
        self.control.call().take()
    }

    /// The time until the next tick, if there is to be one.
    pub fn sleep_limit(&self) -> Option<Duration> {
        (self.links > 0 && !self.away)
            .then(|| self.next_tick.saturating_duration_since(Instant::now()))
    }

    fn announce_news(&self) {
        self.control.news().add(1);
    }

    pub fn set_busy(&self, busy: bool) {
        if self.control.busy().is_set() != busy {
            self.control.busy().set(busy);
        }
    }
}

impl State {
    pub(super) fn is_away(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.away)
    }

    /// Tells the guest if there are peers to map.
    pub(super) fn announce_peers(&self) {
        let is_new = |inbox: &Incoming| !inbox.offered && inbox.peer.is_some();
        if let Some(watch) = self.watch.as_ref().filter(|_| self.inboxes.iter().any(is_new)) {
            watch.announce_news();
        }
    }

    fn inbox_of(&mut self, peer: u32) -> Option<&mut Incoming> {
        let mut inboxes = self.inboxes.iter_mut();
        inboxes.find(|inbox| inbox.peer.as_ref().is_some_and(|its| its.number == peer))
    }

    /// Whether the guest has left work undone for a whole tick: the same message is still at the
    /// head of a linked inbox, or the same ACKs are still unprocessed.
    fn has_leftovers(&mut self) -> bool {
        let mut any = false;
        for inbox in self.inboxes.iter_mut().filter(|inbox| inbox.is_linked()) {
            let waiting = inbox.has_mail().then(|| inbox.position());
            any |= waiting.is_some() && waiting == inbox.waiting_at_tick;
            inbox.waiting_at_tick = waiting;
        }
        for peer in self.peers.iter().filter(|peer| peer.is_linked()) {
            any |= peer.outbox.lock().has_old_acks();
        }
        any
    }
}

impl Adapter {
    /// Notes whether the guest polls, and decides whether the host must look at the linked inboxes.
    #[inline]
    pub(super) fn watch_guest(&self, state: &mut State) {
        let Some(watch) = state.watch.as_mut().filter(|watch| watch.links > 0) else { return };
        let now = Instant::now();
        let urged = self.node.take_urge();
        let ticks = now >= watch.next_tick;
        if !(urged || ticks || watch.away) {
            return;
        }
        let polled = watch.control.polling().take();
        watch.polled_since_tick |= polled;
        watch.urged_in_vain &= !polled;
        let mut away = watch.away && !polled;
        if urged {
            away |= std::mem::replace(&mut watch.urged_in_vain, !polled);
        }
        if ticks {
            away |= !std::mem::take(&mut watch.polled_since_tick);
            watch.next_tick = now + TICK;
        }
        let changed = away != std::mem::replace(&mut watch.away, away);
        if changed {
            self.guest.set_away(away);
            watch.next_tick = now + TICK;
            // Wake a sleeping worker, so that it limits its next sleep to the tick.
            self.node.wake();
        }
        if (changed || urged || (ticks && !away && state.has_leftovers()))
            && let Some(watch) = &state.watch
        {
            watch.call();
        }
    }

    /// Takes a link back from the guest, whose lock the caller must hold.
    pub(super) fn take_link_back(&self, state: &mut State, peer: u32) {
        let Some(inbox) = state.inbox_of(peer).filter(|inbox| inbox.is_linked()) else { return };
        let index = inbox.index;
        self.guest.remove_inbox(index);
        inbox.move_cursors(None);
        if let Some(peer) = &inbox.peer {
            peer.move_cursors(None);
        }
        if let Some(watch) = &mut state.watch {
            watch.control.link(index).peer().set(0_u64);
            watch.links -= 1;
            watch.announce_news();
            watch.call();
        }
    }
}

impl DirectPath for Adapter {
    fn enable(&self, control: Held<Control>) -> Result<(), Errno> {
        let mut state = self.progress.state.lock();
        if state.watch.is_some() {
            return Err(Errno::EBUSY);
        }
        self.guest.set_control(Some(control.clone()));
        state.watch = Some(Watch {
            control,
            links: 0,
            away: false,
            next_tick: Instant::now(),
            polled_since_tick: false,
            urged_in_vain: false,
        });
        state.announce_peers();
        Ok(())
    }

    fn disable(&self) {
        let state = &mut *self.progress.state.lock();
        for peer in state.peers.clone() {
            self.take_link_back(state, peer.number);
        }
        for inbox in &mut state.inboxes {
            inbox.offered = false;
        }
        state.watch = None;
        self.guest.set_control(None);
    }

    fn next_offer(&self) -> Option<PeerOffer> {
        let mut state = self.progress.state.lock();
        if self.has_changes() {
            self.meet_peers(&mut state);
        }
        state.inboxes.iter_mut().filter(|inbox| !inbox.offered).find_map(|inbox| {
            let peer = inbox.peer.as_ref().filter(|peer| !peer.node.dead.load(Relaxed))?;
            inbox.offered = true;
            Some(PeerOffer {
                peer: peer.number,
                link: inbox.index as u32,
                lid: Port { lid: inbox.lid, ..self.port }.shown_lid(),
                inboxes: [
                    self.node.segment.inbox_place(inbox.index),
                    peer.node.segment.inbox_place(peer.index),
                ],
            })
        })
    }

    fn link(&self, peer: u32) {
        let state = &mut *self.progress.state.lock();
        let Some(control) = state.watch.as_ref().map(|watch| watch.control.clone()) else { return };
        let Some(inbox) = state.inbox_of(peer).filter(|inbox| !inbox.is_linked()) else { return };
        let Some(peer) = inbox.peer.clone().filter(|peer| !peer.outbox.lock().lost) else { return };
        let record = control.map(|control| control.link(inbox.index));
        inbox.move_cursors(Some(record.clone()));
        peer.move_cursors(Some(record.clone()));
        record.peer().set(peer.number);
        self.guest.add_inbox(inbox.index, inbox.area.map(InboxArea::inbox));
        if let Some(watch) = &mut state.watch {
            if watch.links == 0 {
                watch.next_tick = Instant::now() + TICK;
                watch.polled_since_tick = true;
            }
            watch.links += 1;
            watch.call();
        }
        self.node.wake();
    }

    fn unlink(&self, peer: u32) {
        self.take_link_back(&mut self.progress.state.lock(), peer);
    }

    fn wake_peer(&self, peer: u32) {
        let state = self.progress.state.lock();
        for known in state.peers.iter().filter(|known| known.number == peer) {
            known.node.urge();
        }
    }

    fn attend(&self, waited_long: bool) -> bool {
        let Some(state) = self.progress.state.try_lock() else { return false };
        let mut has_news = state.inboxes.iter().any(|inbox| inbox.is_linked() && inbox.has_mail());
        for peer in state.peers.iter().filter(|peer| peer.is_linked()) {
            let mut outbox = peer.outbox.lock();
            if !outbox.is_awaiting() {
                continue;
            }
            if outbox.has_fresh_acks() {
                has_news = true;
            } else if outbox.is_stale(Instant::now()) || waited_long {
                peer.node.urge();
            }
        }
        has_news
    }
}
