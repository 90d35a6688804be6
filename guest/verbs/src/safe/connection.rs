//! Connecting queue pairs by socket address, with the adapter's connection manager.

use alloc::sync::{Arc, Weak};
use core::net::SocketAddr;
use core::ops::Deref;

use verbring_abi::Errno;
use verbring_abi::verbs::cm::{event, port_space, rdma_ucm_conn_param};
use verbring_abi::verbs::{RETRY_FOR_EVER, ibv_qp_attr, qp_state};

use super::cm_events::Subscription;
use super::queue_pair::{MOST_RETRIES, RNR_TIMER_120_US};
use super::{Device, Error, QueuePair};
use crate::raw::CmId;

/// How long finding an address, and then a route, may take.
const RESOLVE_MS: u32 = 2000;

/// Holds a port of RDMA-CM's TCP port space. Dropping it rejects the requests that still wait.
pub struct Listener {
    _id: CmId,
    events: Subscription,
    address: SocketAddr,
}

/// A peer's connection request. Dropping it rejects the peer.
pub struct Request {
    id: CmId,
    device: Device,
    /// How many reads the peer will have outstanding, and how many it will answer.
    reads: (u8, u8),
    addresses: [SocketAddr; 2],
}

/// A connected queue pair, which it derefs to. Dropping it disconnects.
///
/// When the peer disconnects or dies, operations that are outstanding end in [`Error::Flushed`].
pub struct Connection {
    queue_pair: QueuePair,
    _id: CmId,
    events: Subscription,
    addresses: [SocketAddr; 2],
}

/// The local and the remote address of an `rdma_cm_id`.
fn addresses(id: &CmId) -> Result<[SocketAddr; 2], Errno> {
    let route = id.route()?;
    Ok([route.src_addr.try_into()?, route.dst_addr.try_into()?])
}

impl Device {
    /// Listens at one of the host's addresses, or at all of them if `address` is the wildcard. Port
    /// zero chooses a free port.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        let events = self.subscribe(Weak::new())?;
        let id = events.channel.create_id(port_space::TCP, events.tag)?;
        id.bind(address)?;
        id.listen()?;
        Ok(Listener { address: id.route()?.src_addr.try_into()?, _id: id, events })
    }
}

impl Listener {
    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Connects a new queue pair to the next peer that asks. Receives may have been posted.
    ///
    /// This waits for that peer's confirmation. To serve others meanwhile, use [`Listener::request`].
    pub async fn accept(&self, queue_pair: QueuePair) -> Result<Connection, Error> {
        queue_pair.check_device(&self.events.device)?;
        self.request().await?.accept(queue_pair).await
    }

    /// Waits for the next peer that asks.
    pub async fn request(&self) -> Result<Request, Error> {
        loop {
            let event = self.events.expect(event::CONNECT_REQUEST).await?;
            let param = event.connection();
            let id = event.request.expect("a request has an identifier");
            // Skip a request whose peer has already given up. Only then does this query fail.
            if id.qp_attr(qp_state::INIT).is_ok() {
                let reads = (param.responder_resources, param.initiator_depth);
                let device = self.events.device.clone();
                return Ok(Request { addresses: addresses(&id)?, id, device, reads });
            }
        }
    }
}

impl Request {
    /// The address that the peer has given as its own.
    pub fn peer_address(&self) -> SocketAddr {
        self.addresses[1]
    }

    /// Connects a new queue pair of the listener's device to the peer.
    pub async fn accept(self, queue_pair: QueuePair) -> Result<Connection, Error> {
        let Self { id, device, reads, addresses } = self;
        queue_pair.check_device(&device)?;
        let events = queue_pair.subscribe()?;
        queue_pair.move_to_rts(&id)?;
        let own = queue_pair.parameters();
        let param = rdma_ucm_conn_param {
            responder_resources: own.responder_resources.min(reads.0),
            initiator_depth: own.initiator_depth.min(reads.1),
            ..own
        };
        id.accept(events.tag, &param).map_err(peer_has_left)?;
        events.expect(event::ESTABLISHED).await?;
        Ok(Connection { queue_pair, _id: id, events, addresses })
    }
}

impl Connection {
    /// Connects a new queue pair to whoever listens at `address`. Receives may have been posted.
    pub async fn connect(queue_pair: QueuePair, address: SocketAddr) -> Result<Self, Error> {
        let events = queue_pair.subscribe()?;
        let id = events.channel.create_id(port_space::TCP, events.tag)?;
        id.resolve_address(address, RESOLVE_MS)?;
        events.expect(event::ADDR_RESOLVED).await?;
        id.resolve_route(RESOLVE_MS)?;
        events.expect(event::ROUTE_RESOLVED).await?;
        id.connect(&queue_pair.parameters())?;
        events.expect(event::CONNECT_RESPONSE).await?;
        queue_pair.move_to_rts(&id)?;
        id.establish().map_err(peer_has_left)?;
        Ok(Self { addresses: addresses(&id)?, queue_pair, _id: id, events })
    }

    /// This end's address.
    pub fn local_address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// The peer's address.
    pub fn peer_address(&self) -> SocketAddr {
        self.addresses[1]
    }

    /// Waits until the peer has disconnected or died.
    pub async fn disconnected(&self) -> Result<(), Error> {
        self.events.end().await
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.queue_pair
    }
}

/// `EINVAL` means that a step of the handshake came in the wrong state. We take them in order, so
/// the peer must have rejected the connection meanwhile.
fn peer_has_left(errno: Errno) -> Error {
    if errno == Errno::EINVAL { Error::Rejected } else { errno.into() }
}

impl QueuePair {
    /// The events of an accepted connection arrive at the listener's device, so the queue pair must
    /// belong to that device.
    fn check_device(&self, device: &Device) -> Result<(), Errno> {
        if Arc::ptr_eq(&self.device().0, &device.0) { Ok(()) } else { Err(Errno::EINVAL) }
    }

    fn subscribe(&self) -> Result<Subscription, Error> {
        self.device().subscribe(Arc::downgrade(&self.queue))
    }

    fn parameters(&self) -> rdma_ucm_conn_param {
        let own = self.endpoint();
        rdma_ucm_conn_param {
            qp_num: own.number.get(),
            responder_resources: own.reads,
            initiator_depth: own.reads,
            retry_count: MOST_RETRIES,
            rnr_retry_count: RETRY_FOR_EVER,
            ..Default::default()
        }
    }

    /// Moves the queue pair to RTS, connected to the peer of `id`. The access rights, retry counts
    /// and RNR timer are the safe interface's own, whatever the peer has asked for.
    fn move_to_rts(&self, id: &CmId) -> Result<(), Error> {
        let reads = self.endpoint().reads;
        for state in [qp_state::INIT, qp_state::RTR, qp_state::RTS] {
            let (given, mask) = id.qp_attr(state).map_err(peer_has_left)?;
            let attr = ibv_qp_attr {
                qp_access_flags: self.device().0.remote_rights,
                max_dest_rd_atomic: given.max_dest_rd_atomic.min(reads),
                max_rd_atomic: given.max_rd_atomic.min(reads),
                min_rnr_timer: RNR_TIMER_120_US,
                retry_cnt: MOST_RETRIES,
                rnr_retry: RETRY_FOR_EVER,
                ..given
            };
            self.queue.qp.modify(&attr, mask)?;
        }
        Ok(())
    }
}
