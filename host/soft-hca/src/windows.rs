//! Memory windows, and the requests that bind and invalidate them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use verbring_abi::Errno;
use verbring_abi::verbs::{access, mw_type, wr_opcode};
use verbring_host::hca::{Mw, Request};

use crate::adapter::Adapter;
use crate::keys;
use crate::numbers::Number;
use crate::qp::{Attempt, Verdict};
use crate::spans::Domain;

const WRITES: u32 = access::REMOTE_WRITE | access::REMOTE_ATOMIC;
const RIGHTS: u32 = WRITES | access::REMOTE_READ;

/// The adapter's memory windows, by their index in the key table.
#[derive(Default)]
pub struct Windows(HashMap<u32, State>);

struct State {
    pd: u32,
    kind: u32,
    key: u32,
    /// The key of its region, and the queue pair that bound it, while it is bound.
    binding: Option<(u32, u32)>,
}

impl Windows {
    pub fn are_bound_to(&self, region: u32) -> bool {
        self.0.values().any(|window| window.binding.is_some_and(|(parent, _)| parent == region))
    }

    fn find(&mut self, domain: Domain, key: u32) -> Option<&mut State> {
        self.0.get_mut(&(key >> 8)).filter(|window| window.pd == domain.pd)
    }
}

impl Adapter {
    /// Invalidates a type 2 window for a send with invalidate that arrived on `domain.qp`. There is
    /// no wait for copies: only that queue pair's peer uses the window, and it has none under way.
    pub fn invalidate_remotely(&self, domain: Domain, key: u32) -> Option<()> {
        let mut windows = self.windows.lock();
        let window = windows.find(domain, key)?;
        let own = window.binding.is_none_or(|(_, qp)| [0, domain.qp].contains(&qp));
        if window.kind != mw_type::TYPE_2 || window.key != key || !own {
            return None;
        }
        if window.binding.take().is_some() {
            self.revoke(key >> 8);
        }
        Some(())
    }

    /// Executes a bind or a local invalidate. If the window is bound, that takes two calls. The
    /// first revokes the key and returns `Revoking`. The caller waits until no copy uses the key,
    /// and then calls again.
    pub fn change_window(&self, domain: Domain, request: Request) -> Attempt {
        let head = request.head();
        let [len, flags_and_key] = request.operands().values;
        let flags = flags_and_key as u32;
        let binds = u32::from(head.opcode) == wr_opcode::BIND_MW;
        let name = if binds { (flags_and_key >> 32) as u32 } else { head.imm_data };
        let mut windows = self.windows.lock();
        let window = windows.find(domain, name).ok_or(Verdict::BAD_BIND)?;

        let parent = head.imm_data;
        let needed = access::MW_BIND | if flags & WRITES == 0 { 0 } else { access::LOCAL_WRITE };
        let within = domain.region(parent, head.remote_addr, len, needed).is_some();
        let allowed = match (binds, window.kind) {
            (false, kind) => kind == mw_type::TYPE_2 && window.key == name,
            (true, _) if head.rkey >> 8 != name >> 8 => false,
            (true, mw_type::TYPE_1) => (within || len == 0) && flags & access::ZERO_BASED == 0,
            (true, _) => within && len != 0 && window.binding.is_none(),
        };
        if !allowed {
            return Err(Verdict::BAD_BIND);
        }
        if window.binding.take().is_some() {
            self.revoke(name >> 8);
            return Err(Verdict::Revoking);
        }
        if binds && len != 0 {
            let qp = if window.kind == mw_type::TYPE_1 { 0 } else { domain.qp };
            let record = &self.node.segment.regions[(name >> 8) as usize];
            record.pd.store(domain.pd, Relaxed);
            record.rights.store(flags & RIGHTS, Relaxed);
            let iova = if flags & access::ZERO_BASED == 0 { head.remote_addr } else { 0 };
            record.iova.store(iova, Relaxed);
            record.len.store(len, Relaxed);
            record.extent_count.store(0, Relaxed);
            record.host.store(0, Relaxed);
            record.parent.store(parent, Relaxed);
            record.qp.store(qp, Relaxed);
            record.start.store(head.remote_addr, Relaxed);
            // Pairs with the acquire in `Regions::find`, which must not see a half-written record.
            record.key.store(head.rkey, Release);
            window.key = head.rkey;
            window.binding = Some((parent, qp));
        }
        Ok(())
    }
}

pub struct Window {
    adapter: Arc<Adapter>,
    number: Number,
}

impl Window {
    pub fn new(adapter: &Arc<Adapter>, pd: u32, kind: u32) -> Result<Self, Errno> {
        let number = adapter.keys.lock().numbers.take()?;
        let state = State { pd, kind, key: keys::key(number), binding: None };
        adapter.windows.lock().0.insert(number.index, state);
        Ok(Self { adapter: adapter.clone(), number })
    }
}

impl Mw for Window {
    fn rkey(&self) -> u32 {
        keys::key(self.number)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(window) = self.adapter.windows.lock().0.remove(&self.number.index) {
            // Binds change the key's low byte. Continue from the last key, so that the next user of
            // this index gets a different one.
            self.number.generation = window.key;
        }
        self.adapter.revoke(self.number.index);
        self.adapter.wait_out_copies();
        self.adapter.keys.lock().numbers.give_back(self.number);
    }
}
