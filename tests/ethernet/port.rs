//! A guest with an Ethernet port, and its raw-packet queue pairs.

use std::mem::MaybeUninit;
use std::sync::Arc;

use verbring_fixture::{End, Guest, Receive, Setup, Wr, wait_for};
use verbring_guest::raw::Flow;
use verbring_guest::verbs::qp_type::RAW_PACKET;
use verbring_guest::verbs::wc_fields::{CVLAN, FLOW_TAG, STANDARD};
use verbring_guest::verbs::wc_status::SUCCESS;
use verbring_guest::{Completion, Transport};
use verbring_host::stats::Frames;
use verbring_inproc::Machine;
use verbring_soft_hca::SoftHca;

use crate::frame::{Mac, Rule};

/// Each receive has this much memory, and so has the frame that is sent, behind them.
pub const SLOT: usize = 10_000;
pub const RECEIVES: u64 = 16;

pub struct Port {
    pub guest: Arc<Guest>,
    machine: Arc<Machine>,
}

/// A queue pair that is ready to send, in a protection domain of its own.
pub struct Queue {
    _flows: Vec<Flow>,
    pub end: End,
}

impl Port {
    pub fn on(transport: Transport) -> Self {
        let (guest, machine) = Guest::in_process(SoftHca::ethernet().unwrap(), 1, transport);
        Self { guest: Arc::new(guest), machine }
    }

    pub fn new() -> Self {
        Self::on(Transport::Ring)
    }

    /// Its own address, which is in its link-local GID.
    pub fn mac(&self) -> Mac {
        let gid = self.guest.device.open().unwrap().query_gid(1, 0).unwrap().raw;
        [gid[8] ^ 2, gid[9], gid[10], gid[13], gid[14], gid[15]]
    }

    /// A queue pair with these rules and no receive.
    pub fn empty_queue(&self, rules: &[Rule]) -> Queue {
        let memory = (RECEIVES as usize + 1) * SLOT;
        let fields = STANDARD | CVLAN | FLOW_TAG;
        let end = End::new(&self.guest, Setup { memory, fields, ..Setup::of(RAW_PACKET) });
        end.connect(end.address());
        let _flows = rules.iter().map(|rule| end.qp.create_flow(&rule.bytes()).unwrap()).collect();
        Queue { _flows, end }
    }

    pub fn queue(&self, rules: &[Rule]) -> Queue {
        let queue = self.empty_queue(rules);
        (0..RECEIVES).for_each(|id| queue.post_receive(id));
        queue
    }

    pub fn counts(&self) -> Frames {
        self.machine.stats().frames.unwrap()
    }

    /// Waits until `count` has reached `expected`.
    #[track_caller]
    pub fn expect_count(&self, count: fn(Frames) -> u64, expected: u64) {
        let found = wait_for("a count", || Some(count(self.counts())).filter(|n| *n >= expected));
        assert_eq!(found, expected, "{:?}", self.counts());
    }
}

impl Queue {
    pub fn post_receive(&self, id: u64) {
        let start = id as usize * SLOT;
        self.end.receive_all([Receive::new(id, [self.end.at(start..start + SLOT)])]);
    }

    /// Sends a frame, and returns the status of its completion.
    pub fn try_send(&self, frame: &[u8], flags: u32) -> u32 {
        let source = self.end.at(RECEIVES as usize * SLOT..RECEIVES as usize * SLOT + frame.len());
        source.set(frame);
        self.end.post([Wr::send(0, [source]).flagged(flags)]);
        self.end.sends.take().status
    }

    #[track_caller]
    pub fn send(&self, frame: &[u8]) {
        assert_eq!(self.try_send(frame, 0), SUCCESS);
    }

    fn read(&self, completion: Completion) -> Vec<u8> {
        assert_eq!(completion.wc.status, SUCCESS);
        let start = completion.wc.wr_id as usize * SLOT;
        let frame = self.end.at(start..start + completion.wc.byte_len as usize).get();
        self.post_receive(completion.wc.wr_id);
        frame
    }

    /// Waits for the next frame, which must be this one.
    #[track_caller]
    pub fn expect(&self, frame: &[u8]) -> Completion {
        let completion = self.end.receives.take_extended();
        assert_eq!(self.read(completion), frame);
        completion
    }

    /// The frames that have been delivered so far.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        // A control verb brings the completion ring up to date.
        self.end.state();
        let mut room = [MaybeUninit::uninit(); RECEIVES as usize];
        let found = self.end.receives.cq.poll_extended(&mut room).unwrap();
        found.iter().map(|completion| self.read(*completion)).collect()
    }
}
