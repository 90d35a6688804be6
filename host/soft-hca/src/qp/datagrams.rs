//! Sends and delivers UD messages. A datagram for another process is copied whole into its inbox,
//! so the send completes at once and needs no ACK.

use std::collections::VecDeque;

use verbring_abi::inbox::{Envelope, Service};
use verbring_abi::verbs::{ibv_global_route, ibv_grh, qp_type, wr_opcode};
use verbring_host::hca::Request;
use zerocopy::IntoBytes;

use super::frames::{ANY_QP, Outgoing};
use super::operations::payload;
use super::responder::Datagram;
use super::transmitter::{Transmission, Transmitter};
use super::{Attempt, End, QueuePair, Verdict};
use crate::adapter::Adapter;
use crate::addresses::Address;
use crate::attributes::MAX_DATAGRAM;
use crate::fabric::incoming::Message;
use crate::groups::{self, EVERY_QP, Group};
use crate::spans::{Payload, Spans};

/// A flag in a message's `remote_addr`, below the Q_Key. It says that the body begins with a GRH.
const WITH_HEADER: u64 = 1 << 16;

#[derive(Default)]
pub struct Datagrams {
    /// The address of each unfinished work request. It is copied at the post, because the address
    /// handle may be destroyed right afterwards.
    pub addresses: VecDeque<Option<Address>>,
    /// For a multicast send that has started, the LIDs of the adapters that it has yet to reach.
    remaining: Option<Vec<u16>>,
    /// The oldest request of a raw-packet queue pair, once it has started.
    frame: Outgoing,
    pub qkey: u32,
    source: Spans,
}

fn header(qp: &QueuePair, route: &ibv_global_route, len: u32) -> ibv_grh {
    const TRANSPORT_HEADER: u8 = 0x1b;
    /// The transport headers and the checksum count as payload.
    const FRAMING: u32 = 12 + 8 + 4;
    let first_word = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
    ibv_grh {
        version_tclass_flow: first_word.to_be(),
        paylen: ((len.next_multiple_of(4) + FRAMING) as u16).to_be(),
        next_hdr: TRANSPORT_HEADER,
        hop_limit: route.hop_limit,
        sgid: qp.adapter.port.gid(route.sgid_index.into()).unwrap_or_default(),
        dgid: route.dgid,
    }
}

impl Datagrams {
    pub fn finish_oldest(&mut self) {
        self.addresses.pop_front();
        self.remaining = None;
        self.frame.forget();
    }

    /// Sends the oldest request, and returns its length, or `None` if an inbox is full.
    pub fn send(&mut self, sender: &mut Transmitter, request: Request) -> Attempt<Option<u32>> {
        let qp = sender.qp;
        if qp.kind == qp_type::RAW_PACKET {
            return self.frame.send(sender, request);
        }
        let address = self.addresses[0]
            .filter(|address| address.pd == qp.pd)
            .ok_or(Verdict::LOCAL_OPERATION)?;
        let payload = payload(qp, request, &mut self.source)?;
        if payload.len() > MAX_DATAGRAM {
            return Err(Verdict::LOCAL_LENGTH);
        }
        let mut head = request.head();
        // A Q_Key with its high bit set stands for the queue pair's own.
        let asked = (head.remote_addr >> 32) as u32;
        let qkey = if asked >> 31 == 0 { asked } else { self.qkey };
        let header = address.route.map(|route| header(qp, &route, payload.len()));
        let to = head.rkey & EVERY_QP;
        let with_header = if header.is_some() { WITH_HEADER } else { 0 };
        head.remote_addr = u64::from(qkey) << 32 | with_header | u64::from(address.lid);
        let sequence = address.sl.into();
        let envelope = Envelope { to, from: qp.number, sequence, service: Service::Datagram };
        let datagram = Datagram { head: envelope.around(head), from: qp.end(), header, payload };

        // Queue pair 1 is for management datagrams. This adapter has none, so drop the message.
        if to == ANY_QP {
            return Ok(Some(payload.len()));
        }
        if !groups::LIDS.contains(&address.lid) {
            return Ok(datagram.reach(sender, address.lid)?.then_some(payload.len()));
        }
        let remaining = self
            .remaining
            .get_or_insert_with(|| datagram.group().map(Group::adapters).unwrap_or_default());
        while let Some(&lid) = remaining.last() {
            if !datagram.reach(sender, lid)? {
                return Ok(None);
            }
            remaining.pop();
        }
        Ok(Some(payload.len()))
    }
}

impl<'a> Datagram<'a> {
    /// Parses a message from the adapter `lid` as a datagram. Returns `None` if it is not a valid
    /// one.
    pub fn in_message(lid: u16, message: Message<'a>) -> Option<Self> {
        let Message::Carried(head, mut body) = message else { return None };
        let header = if head.remote_addr & WITH_HEADER == 0 { None } else { Some(body.take()?) };
        let is_send = matches!(head.opcode.into(), wr_opcode::SEND | wr_opcode::SEND_WITH_IMM);
        let from = End { lid, qp: Envelope::of(head).from };
        let is_valid = is_send && body.len() <= MAX_DATAGRAM as usize;
        is_valid.then_some(Self { head, from, header, payload: Payload::One(body) })
    }

    fn group(&self) -> Option<Group> {
        Group::new(self.header?.dgid, self.head.remote_addr as u16)
            .filter(|_| Envelope::of(self.head).to == EVERY_QP)
    }

    /// Delivers or sends the datagram to the adapter `lid`. Returns false if it must wait for room
    /// in that adapter's inbox.
    fn reach(&self, sender: &mut Transmitter, lid: u16) -> Attempt<bool> {
        let adapter = &sender.qp.adapter;
        if lid == adapter.port.lid {
            return self.deliver(adapter, sender.receives_current).map(|()| true);
        }
        let header = self.header.as_ref().map_or(&[][..], IntoBytes::as_bytes);
        Ok(sender.send(lid, self.head, header, self.payload)? != Transmission::Blocked)
    }

    /// Delivers the datagram to queue pairs of `adapter`. Without `receives_current`, a missing
    /// receive does not drop it: `NotReady` tells the caller to submit the guest's receives and try
    /// again.
    pub fn deliver(&self, adapter: &Adapter, receives_current: bool) -> Attempt {
        let take = |number: u32| {
            adapter.find_qp(number).map_or(Verdict::Lost, |qp| {
                let mut responder = qp.responder.lock();
                let verdict = responder.take_datagram(&qp, self);
                responder.commit(&qp);
                verdict
            })
        };
        match self.group() {
            Some(_) if !receives_current => Err(Verdict::NO_RECEIVE),
            Some(group) => {
                let members = adapter.groups.lock().members(group);
                for member in members {
                    take(member);
                }
                Ok(())
            }
            None => match take(Envelope::of(self.head).to) {
                verdict @ Verdict::NotReady(_) if !receives_current => Err(verdict),
                Verdict::LOCAL_PROTECTION => Err(Verdict::LOCAL_PROTECTION),
                _ => Ok(()),
            },
        }
    }
}
