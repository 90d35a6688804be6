//! The three steps of the direct path, which the guest takes for one peer while it holds the
//! control block's lock. It *starts* a send by copying it to the peer's inbox, *delivers* a message
//! from its own inbox to a receive buffer, and *settles* ACKs by completing the sends that they
//! cover.
//!
//! The peer can write both inboxes at any time. So a head is copied once, and the copy is checked
//! against what the guest's own rings and records say.

use core::slice;
use core::sync::atomic::Ordering::Relaxed;

use verbring_abi::direct::{Control, Field, ReceiveRecord};
use verbring_abi::entry::{HEAD_WORDS, Head};
use verbring_abi::inbox::{Envelope, INBOX_SLOTS, MAX_PAYLOAD, Service, opcode, slots_of};
use verbring_abi::prefetch_for_write;
use verbring_abi::ring::{Consumer, Ring};
use verbring_abi::verbs::{ibv_sge, ibv_wc, send_flags, wc_flags, wc_opcode, wr_opcode};

use super::{Connection, Peer, Tables};
use crate::host::Host;
use crate::raw::CqState;
use crate::rings::Completions;

/// Why a step ended before it was done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// Only the host can go on.
    Host,
    /// Another thread has a completion queue locked, or the program has yet to poll one.
    Later,
}

/// Why the next send cannot start.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hindrance {
    /// The inbox is full.
    Room,
    /// Only the host can carry this work request, and earlier ones are still in flight.
    Order,
    Host,
}

/// The completion queue that is being polled, which is locked already.
pub(crate) struct Polled<'a>(pub Option<(&'a CqState, &'a mut Completions)>);

pub(super) struct Steps<'a> {
    host: &'a Host,
    control: &'a Control,
    tables: &'a Tables,
    peer: &'a Peer,
    /// The classes of the peer's queue pairs that were sent messages. `acknowledged` has those that
    /// were sent ACKs.
    pub sent_to: u64,
    pub acknowledged: u64,
}

#[inline(always)]
fn class(number: u32) -> u64 {
    Service::Reliable.class(number)
}

#[inline(always)]
fn is_plain_send(head: Head) -> bool {
    matches!(head.opcode.into(), wr_opcode::SEND | wr_opcode::SEND_WITH_IMM)
}

/// The head of the request at `position`, and the start of its body.
#[inline(always)]
fn request_at(ring: &Ring, position: u32) -> Option<(Head, [u64; 8 - HEAD_WORDS])> {
    let [a, b, c, d, body @ ..] = Consumer::at(ring, position).peek()?;
    Some((Head::from_words([a, b, c, d]), body))
}

impl<'a> Steps<'a> {
    #[inline(always)]
    pub fn new(host: &'a Host, control: &'a Control, tables: &'a Tables, peer: &'a Peer) -> Self {
        Self { host, control, tables, peer, sent_to: 0, acknowledged: 0 }
    }

    /// Whether the host lets the guest serve one direction of `connection`. `permit` is that
    /// direction's permit field.
    #[inline(always)]
    fn may_serve(&self, connection: &Connection, permit: Field) -> bool {
        permit.get() == connection.permit
            && connection.peer_number() == self.peer.number
            && self.control.hint().get() & class(connection.number) != 0
    }

    /// Locks `cq`, unless it is the one being polled, and runs `job` with it and the number of CQEs
    /// that may be added. Fails if it is full, or its ring has not been read up to `barrier`.
    #[inline(always)]
    fn with_queue<T>(
        &self,
        polled: &mut Polled,
        (cq, barrier): (&CqState, Field),
        job: impl FnOnce(&mut Completions, usize) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let mut guard;
        let completions = match &mut polled.0 {
            Some((own, completions)) if core::ptr::eq(*own, cq) => &mut **completions,
            _ => {
                guard =
                    self.host.try_lock(cq.ring.as_ref().ok_or(Stop::Host)?).ok_or(Stop::Later)?;
                &mut *guard
            }
        };
        match completions.room_behind(barrier.position(), cq.capacity.load(Relaxed)) {
            0 => Err(Stop::Host),
            room => job(completions, room),
        }
    }

    /// Starts the sends that were just posted. Returns false if the worker must be notified.
    #[inline(always)]
    pub fn start(&mut self, connection: &Connection) -> bool {
        match self.peer.is_open().then(|| self.start_sends(connection)) {
            Some(Ok(())) => true,
            None | Some(Err(Hindrance::Host)) => false,
            Some(Err(_)) => self.start_after_settling(connection),
        }
    }

    #[cold]
    fn start_after_settling(&mut self, connection: &Connection) -> bool {
        let record = &self.peer.record;
        let before = record.settled().get();
        let settled = self.settle(&mut Polled(None));
        // These ACKs are now settled, so no later poll will see them. Restart any other queue pairs
        // that were waiting for them.
        if record.blocked().is_set() && record.settled().get() != before {
            self.unblock();
        }
        let Err(hindrance) = self.start_sends(connection) else { return true };
        if hindrance != Hindrance::Host {
            self.peer.record.blocked().set(true);
        }
        // A send that only waits for room needs no notification: a later poll starts it, or the
        // host does if the program stops polling.
        hindrance == Hindrance::Room && settled != Err(Stop::Host)
    }

    #[inline(always)]
    fn start_sends(&mut self, connection: &Connection) -> Result<(), Hindrance> {
        let record = connection.record();
        let Peer { record: cursors, outbox, .. } = self.peer;
        let remote_class = class(connection.remote());
        while let Some((request, body)) = request_at(&connection.sends, record.started().position())
        {
            // A peer that is not polling must be woken. Leave that to the host, which can wake it
            // once for many sends.
            if !self.may_serve(connection, record.send_permit())
                || outbox.hint() & remote_class == 0
            {
                return Err(Hindrance::Host);
            }
            let started = record.started().position();
            let written = cursors.written().get();
            let is_first = started == record.finished().position();
            if !is_plain_send(request) {
                return Err(if is_first { Hindrance::Host } else { Hindrance::Order });
            }
            let buffer = if request.is_inline() {
                None
            } else {
                let domain = (connection.domains[0], false);
                let list = (&body, request.body_len);
                Some(
                    self.tables
                        .keys
                        .resolve(self.control, domain, list, usize::MAX)
                        .ok_or(Hindrance::Host)?,
                )
            };
            let len = buffer.as_ref().map_or(request.body_len.into(), |buffer| buffer.len());
            if len > MAX_PAYLOAD {
                return Err(Hindrance::Host);
            }
            let unsettled = written.wrapping_sub(cursors.settled().get()) + slots_of(len as u16);
            let room = INBOX_SLOTS.checked_sub(unsettled).ok_or(Hindrance::Room)?;

            let target = outbox.body(written);
            // SAFETY: the length is at most `MAX_PAYLOAD`, which fits at any position of an inbox,
            // even when rounded up to whole words. The first slot always has room for four words of
            // body.
            unsafe {
                match buffer {
                    Some(buffer) => buffer.copy_to(target),
                    None => {
                        target.cast::<[u64; 4]>().write(body);
                        let rest = slice::from_raw_parts_mut(
                            target.cast::<u64>().add(4),
                            request.extra_words(),
                        );
                        Consumer::at(&*connection.sends, started).advance(rest);
                    }
                }
            }
            let sequence = record.sequence().get() as u16;
            let envelope = Envelope {
                to: connection.remote(),
                from: connection.number,
                sequence,
                service: Service::Reliable,
            };
            let Head { opcode, flags, imm_data, .. } = request;
            let head = Head { opcode, flags, imm_data, body_len: len as u16, ..Head::default() };
            let next = outbox.publish(written, envelope.around(head));
            outbox.prefetch(next, room);

            cursors.written().set(next);
            if connection.signal_all || u32::from(flags) & send_flags::SIGNALED != 0 {
                cursors.awaited().set(next);
            }
            if is_first {
                record.oldest().set(written);
            }
            record.sequence().set(sequence.wrapping_add(1));
            record.started().set(started.wrapping_add(request.slots()));
            // Count the send only if the host has not: it may have read this WQE already, and left
            // it because the inbox was full.
            if record.offered().position() == started {
                record.offered().set(record.started().get());
                self.control.sent().add(1);
            }
            self.sent_to |= remote_class;
        }
        Ok(())
    }

    /// Settles the ACKs that are awaited, and then delivers up to `most` messages.
    #[inline(always)]
    pub fn serve(&mut self, polled: &mut Polled, most: usize) -> Result<(), Stop> {
        if !self.peer.is_open() {
            return Err(Stop::Later);
        }
        if self.peer.has_wanted_acks() {
            let settled = self.settle(polled);
            if self.peer.record.blocked().is_set() && settled.is_ok() {
                self.unblock();
            }
            settled?;
        }
        self.deliver(polled, most)
    }

    /// Retries the sends of all the peer's queue pairs, since any may have been waiting for ACKs.
    #[inline(never)]
    fn unblock(&mut self) {
        let Peer { record, connections, .. } = self.peer;
        let tables = self.tables;
        record.blocked().set(false);
        // A different one goes first each time, since the first may take all the room.
        let first = (record.settled().get() as usize).wrapping_mul(0x9e37_79b9) >> 8;
        let (later, earlier) = connections.split_at(first % connections.len().max(1));
        for connection in
            earlier.iter().chain(later).filter_map(|number| tables.connections.get(*number))
        {
            match self.start_sends(connection) {
                Ok(()) => {}
                Err(Hindrance::Room | Hindrance::Order) => record.blocked().set(true),
                Err(Hindrance::Host) => {
                    self.host.sends_waiting.store(true, Relaxed);
                    if connection.board.mark(connection.ring_number) {
                        self.host.ring_doorbell();
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn settle(&self, polled: &mut Polled) -> Result<(), Stop> {
        let Peer { record: cursors, outbox, .. } = self.peer;
        let acknowledged = outbox.acknowledged();
        let mut position = cursors.settled().get();
        if !(position..=cursors.written().get()).contains(&acknowledged) {
            return Err(Stop::Host);
        }
        while position < acknowledged {
            let head = outbox.head(position);
            let Envelope { from, service, .. } = Envelope::of(head);
            let next = position + slots_of(head.body_len);
            if head.opcode >= opcode::TICKET || next > acknowledged {
                return Err(Stop::Host);
            }
            if service != Service::Datagram {
                self.finish(
                    self.tables.connections.get(from).ok_or(Stop::Host)?,
                    position,
                    polled,
                )?;
            }
            position = next;
            cursors.settled().set(position);
        }
        Ok(())
    }

    /// Completes the work request whose message at `position` has been acknowledged.
    #[inline(always)]
    fn finish(
        &self,
        connection: &Connection,
        position: u64,
        polled: &mut Polled,
    ) -> Result<(), Stop> {
        let record = connection.record();
        if !self.may_serve(connection, record.send_permit()) {
            return Err(Stop::Host);
        }
        let finished = record.finished().position();
        if finished == record.started().position() || position < record.oldest().get() {
            return Ok(());
        }
        let (request, body) = request_at(&connection.sends, finished).ok_or(Stop::Host)?;
        if connection.signal_all || u32::from(request.flags) & send_flags::SIGNALED != 0 {
            let list: [ibv_sge; 2] = zerocopy::transmute!(body);
            let byte_len = match list.get(..usize::from(request.body_len) / size_of::<ibv_sge>()) {
                _ if request.is_inline() => request.body_len.into(),
                Some(list) => list.iter().map(|sge| sge.length).sum(),
                None => return Err(Stop::Host),
            };
            // The host also puts short writes with immediate data into the inbox.
            let opcode = match request.opcode.into() {
                wr_opcode::RDMA_WRITE_WITH_IMM => wc_opcode::RDMA_WRITE,
                _ => wc_opcode::SEND,
            };
            let wc = ibv_wc {
                wr_id: request.wr_id,
                opcode,
                byte_len,
                qp_num: connection.number,
                ..ibv_wc::default()
            };
            self.with_queue(polled, (&connection.send_cq, record.send_barrier()), |queue, _| {
                queue.add(wc, false);
                Ok(())
            })?;
        }
        record.finished().set(finished.wrapping_add(request.slots()));
        Ok(())
    }

    /// A copy of the next message's head. `None` if there is none, or if ACKs must be settled
    /// first.
    #[inline(always)]
    fn next_message(&self) -> Option<Head> {
        let inbox = &self.peer.inbox;
        let position = self.peer.record.read().get();
        // As on a wire, a send completes before the reply to it arrives.
        (inbox.has_message(position) && !self.peer.has_wanted_acks()).then(|| inbox.head(position))
    }

    #[inline(always)]
    fn deliver(&mut self, polled: &mut Polled, most: usize) -> Result<(), Stop> {
        let mut next = self.next_message();
        let mut count = 0;
        let mut outcome = Ok(());
        while let (Some(head), Ok(())) = (next, outcome) {
            let connection = self.tables.connections.get(Envelope::of(head).to);
            let connection =
                connection.filter(|its| self.may_serve(its, its.record().receive_permit()));
            let Some(connection) = connection else {
                outcome = Err(Stop::Host);
                break;
            };
            let record = connection.record();
            let before = count;
            // Lock the CQ once for a run of messages to the same queue pair.
            outcome = self.with_queue(
                polled,
                (&connection.recv_cq, record.receive_barrier()),
                |queue, room| {
                    let mut outcome = Ok(());
                    while let Some(head) =
                        next.filter(|head| Envelope::of(*head).to == connection.number)
                    {
                        let Some(wc) = self.place(connection, head) else {
                            outcome = Err(Stop::Host);
                            break;
                        };
                        queue.add(wc, u32::from(head.flags) & send_flags::SOLICITED != 0);
                        count += 1;
                        next = if count < most && count - before < room {
                            self.next_message()
                        } else {
                            None
                        };
                    }
                    // ACK before the program can see the completions, so that no reply overtakes
                    // the ACK.
                    self.peer.inbox.acknowledge(self.peer.record.read().get());
                    outcome
                },
            );
            self.acknowledged |= if count > before { class(connection.remote()) } else { 0 };
        }
        self.control.received().add(count as u64);
        // After any delivery, do not call the host yet. The program may react by posting the
        // receives that the next message needs.
        if count > 0 { Ok(()) } else { outcome }
    }

    /// Copies the message with this head into the oldest receive's buffer, and returns the CQE.
    /// Returns `None`, and changes nothing, if either the message or the receive needs the host.
    #[inline(always)]
    fn place(&self, connection: &Connection, head: Head) -> Option<ibv_wc> {
        let record = connection.record();
        let queue = ReceiveRecord::of(&connection.receives);
        let Envelope { from, sequence, service, .. } = Envelope::of(head);
        let due = service == Service::Reliable
            && from == connection.remote()
            && sequence == record.expected().get() as u16;
        let taken = queue.taken().position();
        let (receive, list) =
            request_at(&connection.receives, taken).filter(|_| due && is_plain_send(head))?;
        let len = usize::from(head.body_len);
        let reserve = queue.reserve().position();
        let domain = (connection.domains[1], true);
        let buffer =
            self.tables.keys.resolve(self.control, domain, (&list, receive.body_len), len)?;
        if buffer.len() < len
            || (reserve > 0 && !connection.receives.is_published(taken.wrapping_add(reserve)))
        {
            return None;
        }
        let position = self.peer.record.read().get();
        // SAFETY: `Inbox::head` clamped the length to what the inbox holds, and `resolve` checked
        // that the buffer is writable and no longer than that.
        unsafe { buffer.fill_from(self.peer.inbox.body(position)) };
        // `resolve` accepts at most two SGEs, so this WQE takes one slot.
        queue.taken().set(taken.wrapping_add(1));
        if let Some((_, [address, ..])) = request_at(&connection.receives, taken.wrapping_add(1)) {
            // Prefetch the next receive's buffer. Its IOVA is usually its virtual address, and a
            // wrong guess is harmless.
            prefetch_for_write(address as usize);
        }
        record.expected().set(sequence.wrapping_add(1));
        self.peer.record.read().set(position + slots_of(head.body_len));
        let with_immediate = u32::from(head.opcode) == wr_opcode::SEND_WITH_IMM;
        Some(ibv_wc {
            wr_id: receive.wr_id,
            opcode: wc_opcode::RECV,
            byte_len: len as u32,
            imm_data: if with_immediate { head.imm_data } else { 0 },
            qp_num: connection.number,
            src_qp: from,
            wc_flags: if with_immediate { wc_flags::WITH_IMM } else { 0 },
            slid: self.peer.lid,
            ..ibv_wc::default()
        })
    }
}
