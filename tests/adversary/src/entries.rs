//! What an attack does with rings and boards.

use verbring_abi::Line;
use verbring_abi::entry::{Head, TO_SHARED_QUEUE};
use verbring_abi::handshake::{BOARD_LINES, Board};
use verbring_abi::ports::{AttachRing, CreateCq, CreateQp, CreateSrq, DOORBELL, WAIT, ring_kind};
use verbring_abi::ring::{HEADER_LINES, Producer, Ring};
use verbring_abi::verbs::{ibv_sge, send_flags};
use verbring_fixture::QKEY;
use verbring_guest::Platform;

use crate::attack::{AttachedRing, Attack, BUFFER_LEN};

const SLOTS: u32 = 64;
const RING_LEN: usize = (HEADER_LINES + SLOTS as usize) * size_of::<Line>();
const BOARD_LEN: usize = BOARD_LINES * size_of::<Line>();

impl Attack<'_> {
    fn attach(&mut self, queue: u64, kind: u32) {
        let address = self.guest.allocate(RING_LEN);
        let attached = self.call(AttachRing { queue, address, slots: SLOTS, kind });
        if attached.errno == 0 {
            let lines = self.guest.lines(address, RING_LEN / size_of::<Line>());
            let (producer, place) =
                (Producer::new(Ring::new(lines)), (attached.worker, attached.ring));
            self.rings.push(AttachedRing { producer, address, kind, place });
            self.remember_address(address);
        }
    }

    pub fn attach_any_ring(&mut self) {
        let (qp, cq, srq) =
            (self.made_by::<CreateQp>(), self.made_by::<CreateCq>(), self.made_by::<CreateSrq>());
        let (queue, kind) = self.among(&[
            (cq, ring_kind::COMPLETION),
            (qp, ring_kind::SEND),
            (qp, ring_kind::RECEIVE),
            (srq, ring_kind::RECEIVE),
        ]);
        self.attach(queue, kind);
    }

    pub fn attach_every_ring(&mut self) {
        self.attach_any_ring();
        for queue in [self.all_made_by::<CreateQp>(), self.all_made_by::<CreateSrq>()].concat() {
            self.attach(queue, ring_kind::SEND);
            self.attach(queue, ring_kind::RECEIVE);
        }
        assert_eq!(self.rings.len(), 11);
    }

    /// An address in the attacker's memory or the bystander's.
    pub fn target(&mut self) -> u64 {
        let start = self.among(&[self.buffer, self.bystander.exposed.at(0..0).address]);
        start + self.among(&[0, 8, 1, 4090, 8190, BUFFER_LEN - 8])
    }

    pub fn sge(&mut self) -> ibv_sge {
        let lkey = if self.choose(4) == 3 { self.number() } else { self.lkey };
        let length = self.among(&[8, 0, 1, 300, 4096, 4097, 9000]);
        ibv_sge { addr: self.buffer + self.among(&[0, 8, 8190]), length, lkey }
    }

    fn publish(&mut self, index: usize) {
        let ([a, b], [c, d]) = (self.sge().to_words(), self.sge().to_words());
        let mut head =
            Head { body_len: self.among(&[16, 32, 0, 24, 8, 40, 64]), ..Head::default() };
        let mut body = [a, b, c, d, a, b, c, d];
        if self.rings[index].kind == ring_kind::SEND {
            let odd = self.among(&[0, 0, send_flags::INLINE as u8, TO_SHARED_QUEUE]);
            (head.opcode, head.flags) = (self.choose(16) as u8, self.choose(8) as u8 | odd);
            let by_handle = u64::from(QKEY) << 32 | u64::from(self.number());
            let (keys, target) = ([self.lkey, self.bystander.exposed.region.rkey()], self.target());
            head.remote_addr = self.among(&[target, target, by_handle]);
            head.rkey = if self.choose(2) == 0 { self.among(&keys) } else { self.number() };
            head.imm_data = self.number();
            let operands = head.operands_len() / 8;
            body.rotate_right(operands);
            body[..operands].fill_with(|| self.word());
        }
        let [a, b, c, d] = head.to_words();
        let entry = self.put([a, b, c, d, body[0], body[1], body[2], body[3]]);
        let extra = &body[4..][..head.extra_words().min(4)];
        self.rings[index].producer.push(self.guest.get(entry), extra);
    }

    fn mark(&mut self, (worker, ring): (u32, u32)) {
        let board = self.guest.boards + u64::from(worker) * BOARD_LEN as u64;
        if Board::new(self.guest.lines(board, BOARD_LINES)).mark(ring) {
            self.guest.machine.write_port(DOORBELL, 0);
        }
    }

    pub fn touch_a_ring(&mut self) {
        if self.rings.is_empty() {
            return self.attach_any_ring();
        }
        let index = self.choose(self.rings.len());
        let AttachedRing { address, place, kind, .. } = self.rings[index];
        match self.choose(16) {
            0 => self.spoil(address, RING_LEN),
            1 => self.spoil(self.guest.boards, 512),
            2 => self.guest.machine.write_port(DOORBELL, 0),
            3..6 => self.guest.machine.write_port(WAIT, 0),
            _ if kind == ring_kind::COMPLETION => {
                let read = self.guest.get::<u64>(address).wrapping_add(self.choose(4) as u64);
                self.guest.set(address, read);
            }
            way => {
                self.publish(index);
                if way > 7 {
                    self.mark(place);
                }
            }
        }
    }
}
