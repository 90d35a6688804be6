//! One guest's RDMA-CM channels, identifiers and waiting events. A number from the guest is used
//! only as a key into these tables.

use std::collections::{BTreeMap, VecDeque};

use slab::Slab;
use verbring_abi::Errno;
use verbring_abi::verbs::cm::{
    rdma_ucm_conn_param, rdma_ucm_event_resp, rdma_ucm_query_route_resp,
};
use verbring_abi::verbs::qp_type;

use super::OwnQueuePairs;
use super::command::{Action, Command, Request, Response};
use crate::events::Notifier;
use crate::hca::{CmEvent, CmOption, CmSubject, ConnectionManager};
use crate::limits::{Budget, Charge, Limit};
use crate::memory::Memory;

pub struct Session {
    manager: Box<dyn ConnectionManager>,
    budget: Budget,
    queue_pairs: OwnQueuePairs,
    channels: Slab<Channel>,
    ids: BTreeMap<u32, Identifier>,
    groups: BTreeMap<u32, Group>,
}

/// How a channel shows that events wait.
pub enum Readiness {
    /// The eventfd belongs to this channel alone, and is readable exactly while an event waits.
    File(Notifier),
    /// The eventfd may be shared with other channels, so it is only signalled here and never read.
    Interrupt(Notifier),
}

struct Channel {
    waiting: VecDeque<Waiting>,
    notifier: Option<Readiness>,
    _charge: Charge,
}

struct Identifier {
    channel: usize,
    /// The guest's own name for the identifier. One that a connection request created has none
    /// until it is accepted.
    uid: u64,
    is_datagram: bool,
    /// How many of its events the guest has fetched. librdmacm waits for as many acknowledgements.
    reported: u32,
    groups: Vec<u32>,
    _charge: Charge,
}

struct Group {
    id: u32,
    uid: u64,
    reported: u32,
    _charge: Charge,
}

struct Waiting {
    event: CmEvent,
    /// The identifier that owns the event: migrating it moves the event, and destroying it drops
    /// the event. For a connection request, this is the listener.
    owner: u32,
    /// For a request: the charge for its identifier, which the guest cannot name yet.
    newcomer: Option<Charge>,
    _charge: Charge,
}

impl Channel {
    fn update_notifier(&self) {
        match (&self.notifier, self.waiting.is_empty()) {
            (Some(Readiness::File(notifier) | Readiness::Interrupt(notifier)), false) => {
                notifier.count_up();
            }
            (Some(Readiness::File(notifier)), true) => notifier.count_down(),
            _ => {}
        }
    }

    fn take_out(&mut self, is_taken: impl Fn(&Waiting) -> bool) -> VecDeque<Waiting> {
        if !self.waiting.iter().any(&is_taken) {
            return VecDeque::new();
        }
        let (taken, kept) = self.waiting.drain(..).partition(is_taken);
        self.waiting = kept;
        self.update_notifier();
        taken
    }
}

impl Session {
    pub fn new(
        manager: Box<dyn ConnectionManager>,
        budget: Budget,
        queue_pairs: OwnQueuePairs,
    ) -> Self {
        Self {
            manager,
            budget,
            queue_pairs,
            channels: Slab::new(),
            ids: BTreeMap::new(),
            groups: BTreeMap::new(),
        }
    }

    pub fn open_channel(&mut self) -> Result<usize, Errno> {
        let _charge = self.budget.charge(Limit::Channels, 1)?;
        Ok(self.channels.insert(Channel { waiting: VecDeque::new(), notifier: None, _charge }))
    }

    pub fn attach_notifier(&mut self, channel: usize, notifier: Readiness) -> Result<(), Errno> {
        let channel = &mut self.channels[channel];
        if channel.notifier.is_some() {
            return Err(Errno::EBUSY);
        }
        channel.notifier = Some(notifier);
        channel.update_notifier();
        Ok(())
    }

    pub fn close_channel(&mut self, channel: usize) {
        // Remove all events at once. Otherwise destroying each identifier would search the events
        // of all the others.
        let events = self.channels[channel].take_out(|_| true);
        self.discard(events);
        let its_own = self.ids.iter().filter(|(_, identifier)| identifier.channel == channel);
        for id in Vec::from_iter(its_own.map(|(id, _)| *id)) {
            self.destroy(id);
        }
        self.channels.remove(channel);
    }

    pub fn serve(
        &mut self,
        channel: usize,
        request: Request,
        memory: &Memory,
    ) -> Result<(), Errno> {
        let Request { command, response } = request;
        match command {
            Command::Create { uid, space, qp_type } => {
                let charge = self.budget.charge(Limit::CmIdentifiers, 1)?;
                let id = self.manager.create(space, qp_type)?;
                self.add(id, channel, uid, qp_type == qp_type::UD, charge);
                response.write(memory, &id)
            }
            Command::GetEvent => self.fetch_event(channel, response, memory),
            Command::Leave { group } => {
                let id = self.groups.get(&group).ok_or(Errno::ENOENT)?.id;
                self.identifier(channel, id)?.groups.retain(|other| *other != group);
                let subject = CmSubject::Group(group);
                self.channels[channel].take_out(|waiting| waiting.event.subject == subject);
                response.write(memory, &self.leave(group))
            }
            Command::Migrate { id } => {
                let identifier = self.ids.get_mut(&id).ok_or(Errno::ENOENT)?;
                let old = std::mem::replace(&mut identifier.channel, channel);
                let events = self.channels[old].take_out(|waiting| waiting.owner == id);
                self.channels[channel].waiting.extend(events);
                self.channels[channel].update_notifier();
                response.write(memory, &identifier.reported)
            }
            Command::On(id, action) => {
                let outcome = self.act(channel, id, action, response, memory);
                self.collect_events();
                outcome
            }
        }
    }

    fn identifier(&mut self, channel: usize, id: u32) -> Result<&mut Identifier, Errno> {
        let identifier = self.ids.get_mut(&id).ok_or(Errno::ENOENT)?;
        if identifier.channel == channel { Ok(identifier) } else { Err(Errno::EINVAL) }
    }

    fn add(&mut self, id: u32, channel: usize, uid: u64, is_datagram: bool, _charge: Charge) {
        let new = Identifier { channel, uid, is_datagram, reported: 0, groups: vec![], _charge };
        self.ids.insert(id, new);
    }

    fn act(
        &mut self,
        channel: usize,
        id: u32,
        action: Action,
        response: Response,
        memory: &Memory,
    ) -> Result<(), Errno> {
        let is_datagram = self.identifier(channel, id)?.is_datagram;
        if asks_for_an_event(&action) {
            self.budget.charge(Limit::CmEvents, 1)?;
        }
        match action {
            Action::Destroy => response.write(memory, &self.destroy(id)),
            Action::SetOption(option) => self.manager.set_option(id, option),
            Action::Bind(address) => self.manager.bind(id, address),
            Action::ResolveAddress { source, destination, timeout_ms } => {
                self.manager.resolve_address(id, source, destination, timeout_ms)
            }
            Action::ResolveRoute { timeout_ms } => self.manager.resolve_route(id, timeout_ms),
            Action::QueryRoute => {
                // The guest's device has no index, so librdmacm finds it by its GUID.
                let route = self.manager.route(id)?;
                response.write(memory, &rdma_ucm_query_route_resp { ibdev_index: !0, ..route })
            }
            Action::QpAttr { state } => response.write(memory, &self.manager.qp_attr(id, state)?),
            Action::Listen => self.manager.listen(id),
            // A request for a datagram service names no queue pair.
            Action::Connect(param) if is_datagram => {
                self.manager.connect(id, &rdma_ucm_conn_param { qp_num: 0, ..param })
            }
            Action::Connect(param) => {
                self.check_queue_pair(&param)?;
                self.manager.connect(id, &param)
            }
            Action::Accept { uid, param: Some(param) } => {
                self.check_queue_pair(&param)?;
                self.manager.accept(id, Some(&param))?;
                self.identifier(channel, id).map(|identifier| identifier.uid = uid)
            }
            // Without parameters, Linux would reply with an invalid queue pair number.
            Action::Accept { param: None, .. } if is_datagram => Err(Errno::EINVAL),
            Action::Accept { param: None, .. } => self.manager.accept(id, None),
            Action::Reject { reason, private_data } => {
                self.manager.reject(id, reason, &private_data)
            }
            Action::Disconnect => self.manager.disconnect(id),
            Action::Notify { event_type } => self.manager.notify(id, event_type),
            Action::Join { uid, address } => {
                let _charge = self.budget.charge(Limit::CmIdentifiers, 1)?;
                let group = self.manager.join(id, address)?;
                self.groups.insert(group, Group { id, uid, reported: 0, _charge });
                self.identifier(channel, id)?.groups.push(group);
                response.write(memory, &group)
            }
            Action::WriteEvent { kind, status, argument } => {
                self.deliver(CmEvent::new(CmSubject::Id(id), kind, status).with(&argument));
                Ok(())
            }
        }
    }

    /// Fails unless the queue pair number is one of the guest's. A peer trusts the number, and ends
    /// any older connection that used it.
    fn check_queue_pair(&self, param: &rdma_ucm_conn_param) -> Result<(), Errno> {
        if self.queue_pairs.contains(param.qp_num) { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// Returns how many of its events the guest has fetched.
    fn destroy(&mut self, id: u32) -> u32 {
        let Some(identifier) = self.ids.remove(&id) else { return 0 };
        let events = self.channels[identifier.channel].take_out(|waiting| waiting.owner == id);
        self.discard(events);
        for group in identifier.groups {
            self.leave(group);
        }
        self.manager.destroy(id);
        identifier.reported
    }

    /// Returns how many of its events the guest has fetched.
    fn leave(&mut self, group: u32) -> u32 {
        self.manager.leave(group);
        self.groups.remove(&group).map_or(0, |group| group.reported)
    }

    /// Rejects the requests among events that nobody will fetch.
    fn discard(&mut self, events: VecDeque<Waiting>) {
        for waiting in events {
            if let CmSubject::Request { id, .. } = waiting.event.subject {
                self.manager.destroy(id);
            }
        }
    }

    pub fn collect_events(&mut self) {
        let mut events = Vec::new();
        self.manager.progress(&mut events);
        for event in events {
            let subject = event.subject;
            if let (None, CmSubject::Request { id, .. }) = (self.deliver(event), subject) {
                self.manager.destroy(id);
            }
        }
    }

    /// Puts an event in its channel, unless its subject is gone or it is a connection request past
    /// the limit.
    fn deliver(&mut self, event: CmEvent) -> Option<()> {
        let (owner, newcomer, _charge) = match event.subject {
            CmSubject::Request { listener, .. } => {
                let charge = self.budget.charge(Limit::CmRequests, 1).ok()?;
                (listener, Some(self.budget.charge(Limit::CmIdentifiers, 1).ok()?), charge)
            }
            // These cannot be refused, and a peer can cause only a few for each identifier.
            CmSubject::Id(id) => (id, None, self.budget.overdraw(Limit::CmEvents, 1)),
            CmSubject::Group(group) => {
                (self.groups.get(&group)?.id, None, self.budget.overdraw(Limit::CmEvents, 1))
            }
        };
        let identifier = self.ids.get(&owner).filter(|identifier| identifier.uid != 0)?;
        let channel = &mut self.channels[identifier.channel];
        channel.waiting.push_back(Waiting { event, owner, newcomer, _charge });
        channel.update_notifier();
        Some(())
    }

    fn fetch_event(
        &mut self,
        channel: usize,
        response: Response,
        memory: &Memory,
    ) -> Result<(), Errno> {
        if self.channels[channel].waiting.is_empty() {
            // Collect events here too, so that a polling guest does not depend on the event thread
            // getting a core.
            self.collect_events();
        }
        let next = self.channels[channel].waiting.pop_front();
        self.channels[channel].update_notifier();
        let Waiting { event, owner, newcomer, .. } = next.ok_or(Errno::EAGAIN)?;
        let identifier = self.identifier(channel, owner)?;
        identifier.reported = identifier.reported.wrapping_add(1);
        let mut uid = identifier.uid;
        let is_datagram = identifier.is_datagram;
        let (CmSubject::Id(id) | CmSubject::Request { id, .. } | CmSubject::Group(id)) =
            event.subject;
        if let Some(charge) = newcomer {
            self.add(id, channel, 0, is_datagram, charge);
        }
        if let (CmSubject::Group(_), Some(group)) = (event.subject, self.groups.get_mut(&id)) {
            uid = group.uid;
            group.reported = group.reported.wrapping_add(1);
        }
        let CmEvent { kind: event, status, param, .. } = event;
        let answer = rdma_ucm_event_resp { uid, id, event, status, param, ..Default::default() };
        response.write(memory, &answer)
    }
}

/// Whether the guest could pile events up by doing this again and again.
fn asks_for_an_event(action: &Action) -> bool {
    matches!(
        action,
        Action::ResolveAddress { .. }
            | Action::ResolveRoute { .. }
            | Action::SetOption(CmOption::Paths(_))
            | Action::Join { .. }
            | Action::WriteEvent { .. }
    )
}
