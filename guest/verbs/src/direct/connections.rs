//! The queue pairs that the guest may serve itself.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use verbring_abi::Held;
use verbring_abi::direct::QpRecord;
use verbring_abi::handshake::Board;
use verbring_abi::ring::Ring;

use crate::raw::CqState;

/// The size of the table, which is indexed by the low bits of the queue pair number. The software
/// adapter's live queue pairs all differ in those bits. If two did collide, one would be left to
/// the host.
const TABLE_LEN: usize = 1 << 15;

/// An RC queue pair on the direct path.
pub(crate) struct Connection {
    pub number: u32,
    /// The value that a permit field of its `QpRecord` must hold for the guest to act.
    pub permit: u64,
    /// Its peer's index in `Peers`, if that peer is mapped.
    pub peer: Option<usize>,
    pub sends: Held<Ring>,
    /// The board of the worker that serves the send ring, and the ring's number on it.
    pub board: Held<Board>,
    pub ring_number: u32,
    /// Its own receive ring, or its SRQ's.
    pub receives: Held<Ring>,
    pub signal_all: bool,
    /// The protection domains of its sends and of its receives, by their handles.
    pub domains: [u64; 2],
    pub send_cq: Arc<CqState>,
    pub recv_cq: Arc<CqState>,
}

impl Connection {
    #[inline(always)]
    pub fn record(&self) -> &QpRecord {
        QpRecord::of(&self.sends)
    }

    #[inline(always)]
    pub fn peer_number(&self) -> u32 {
        (self.permit >> 32) as u32
    }

    /// The number of the queue pair at the other end.
    #[inline(always)]
    pub fn remote(&self) -> u32 {
        self.permit as u32
    }
}

#[derive(Default)]
pub(crate) struct Connections(Vec<Option<Box<Connection>>>);

impl Connections {
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&Connection> {
        self.0.get(number as usize % TABLE_LEN)?.as_deref().filter(|found| found.number == number)
    }

    pub fn insert(&mut self, connection: Connection) -> &mut Connection {
        let index = connection.number as usize % TABLE_LEN;
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index].insert(Box::new(connection))
    }

    pub fn remove(&mut self, number: u32) -> Option<Box<Connection>> {
        self.0.get_mut(number as usize % TABLE_LEN)?.take_if(|found| found.number == number)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.0.iter_mut().flatten().map(|connection| &mut **connection)
    }
}
