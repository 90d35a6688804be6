//! Emulates inline sends for a provider that does not copy inline data. The data is copied to a
//! registered buffer, and sent from there.

use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::ibv_sge;
use verbring_host::hca::Extent;
use vm_memory::{Bytes, MmapRegion, VolatileMemory};

use crate::memory::{Domain, Registration};

/// A registered buffer with one slot for each request that the send queue can hold.
pub struct InlineCopies {
    registration: Registration,
    memory: Arc<MmapRegion>,
    places: u32,
    place_len: usize,
}

impl InlineCopies {
    pub fn new(pd: Arc<Domain>, depth: u32, most_inline: u32) -> Result<Self, Errno> {
        let places = depth.next_power_of_two();
        let place_len = most_inline as usize;
        let memory = MmapRegion::new(places as usize * place_len).map_err(|_| Errno::ENOMEM)?;
        let memory = Arc::new(memory);
        let whole = Extent::new(memory.clone(), 0, memory.size()).ok_or(Errno::ENOMEM)?;
        let registration = Registration::new(pd, memory.as_ptr() as u64, &[whole], 0)?;
        Ok(Self { registration, memory, places, place_len })
    }

    /// Copies `data` to the slot of the request with this sequence number, and returns an SGE for
    /// it. The copy lasts until a later request reuses the slot.
    pub fn keep(&self, sequence: u32, data: &[u8]) -> Result<ibv_sge, Errno> {
        let offset = (sequence % self.places) as usize * self.place_len;
        let place = self.memory.get_slice(offset, self.place_len).expect("one of the places");
        place.write_slice(data, 0).map_err(|_| Errno::EINVAL)?;
        let addr = self.registration.iova + offset as u64;
        Ok(ibv_sge { addr, length: data.len() as u32, lkey: self.registration.lkey() })
    }
}
