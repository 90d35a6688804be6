//! Reliable connections.

use alloc::sync::Arc;
use core::ops::RangeBounds;
use core::ptr;

use verbring_abi::Errno;
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::{
    RETRY_FOR_EVER, ibv_ah_attr, ibv_gid, ibv_global_route, ibv_qp_attr, ibv_qp_cap, ibv_recv_wr,
    ibv_send_wr, qp_state, qp_type, send_flags, wr_opcode,
};

use super::operation::Outstanding;
use super::{Buffer, Device, Endpoint, Error, Message, Operation, Remote};
use crate::raw::{CqInit, QpInit};

/// About half a second of silence, in eight tries, means that the peer is lost.
const TIMEOUT_67_MS: u8 = 14;
pub(super) const MOST_RETRIES: u8 = 7;
pub(super) const RNR_TIMER_120_US: u8 = 7;

/// One end of a reliable connection. Operations are posted by the call, and are carried out in
/// that order whether or not they are awaited. Dropping it ends those that are outstanding.
pub struct QueuePair {
    pub(super) queue: Arc<Outstanding>,
    endpoint: Endpoint,
}

impl Device {
    /// A queue pair on which `depth` receives, and as many other operations, may be outstanding.
    pub fn queue_pair(&self, depth: u32) -> Result<QueuePair, Error> {
        let open = &*self.0;
        let entries = depth.saturating_mul(2);
        let init = CqInit { entries, channel: Some(&open.channel), ..CqInit::default() };
        let cq = open.context.create_cq_with(&init)?;
        let sges = ibv_qp_cap { max_send_sge: 1, max_recv_sge: 1, ..Default::default() };
        let cap = ibv_qp_cap { max_send_wr: depth, max_recv_wr: depth, ..sges };
        let qp = open.pd.create_qp(&QpInit::new(&cq, &cq, qp_type::RC, cap))?;
        // An adapter may grant more than was asked for, and the completions must still fit.
        let granted = qp.cap().max_send_wr + qp.cap().max_recv_wr;
        if granted > cq.capacity() {
            cq.resize(granted)?;
        }
        let attr = ibv_qp_attr {
            qp_state: qp_state::INIT,
            port_num: open.port,
            qp_access_flags: open.remote_rights,
            ..Default::default()
        };
        qp.modify(&attr, STATE | PKEY_INDEX | PORT | ACCESS_FLAGS)?;

        let port = open.context.query_port(open.port)?;
        let limits = open.context.query_device()?;
        let endpoint = Endpoint {
            gid: open.context.query_gid(open.port, open.gid_index.into())?.raw,
            number: qp.number().into(),
            sequence: qp.number().into(),
            lid: port.lid.into(),
            mtu: port.active_mtu as u8,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(0, 16) as u8,
            reserved: [0; _],
        };
        Ok(QueuePair { queue: Outstanding::new(self.clone(), qp, cq), endpoint })
    }
}

fn operands(remote: Remote) -> [u64; 4] {
    [remote.address, remote.key.into(), 0, 0]
}

fn refusal(errno: Errno) -> Error {
    if errno == Errno::ENOMEM { Error::QueueFull } else { errno.into() }
}

impl QueuePair {
    /// What the peer must connect to.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    pub(super) fn device(&self) -> &Device {
        &self.queue.device
    }

    /// Connects, once. Receives may be posted before that, and anything else only after.
    pub fn connect(&self, peer: Endpoint) -> Result<(), Error> {
        let own = self.endpoint;
        let open = &self.queue.device.0;
        let dgid = ibv_gid { raw: peer.gid };
        let attr = ibv_qp_attr {
            ah_attr: ibv_ah_attr {
                grh: ibv_global_route {
                    dgid,
                    sgid_index: open.gid_index,
                    hop_limit: 64,
                    ..Default::default()
                },
                dlid: peer.lid.get(),
                is_global: (peer.lid == 0).into(),
                port_num: open.port,
                ..Default::default()
            },
            path_mtu: own.mtu.min(peer.mtu).into(),
            dest_qp_num: peer.number.get(),
            rq_psn: peer.sequence.get(),
            sq_psn: own.sequence.get(),
            max_dest_rd_atomic: own.reads,
            max_rd_atomic: own.reads.min(peer.reads),
            min_rnr_timer: RNR_TIMER_120_US,
            timeout: TIMEOUT_67_MS,
            retry_cnt: MOST_RETRIES,
            rnr_retry: RETRY_FOR_EVER,
            ..Default::default()
        };
        for (qp_state, mask) in [
            (qp_state::RTR, AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
            (qp_state::RTS, TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC),
        ] {
            self.queue.qp.modify(&ibv_qp_attr { qp_state, ..attr }, STATE | mask)?;
        }
        Ok(())
    }

    /// Offers `range` of `buffer` for the peer's next message, and resolves to that one's length.
    /// An RDMA write with immediate data also consumes a receive, but puts nothing into its buffer,
    /// so the length is then zero.
    pub fn receive(&self, buffer: Buffer, range: impl RangeBounds<usize>) -> Operation {
        self.post_receive(buffer, range, |message| if message.is_write { 0 } else { message.len })
    }

    /// [`QueuePair::receive`], but it also tells the message's immediate data.
    pub fn receive_message(
        &self,
        buffer: Buffer,
        range: impl RangeBounds<usize>,
    ) -> Operation<Message> {
        self.post_receive(buffer, range, |message| message)
    }

    fn post_receive<T>(
        &self,
        buffer: Buffer,
        range: impl RangeBounds<usize>,
        show: fn(Message) -> T,
    ) -> Operation<T> {
        let sge = buffer.sge(range);
        self.queue.start(buffer, sge, show, |wr_id, sge| {
            let sg_list = ptr::from_ref(sge).expose_provenance() as u64;
            let request = ibv_recv_wr { wr_id, sg_list, num_sge: 1, ..Default::default() };
            // SAFETY: the request has one valid SGE, and the queue keeps the buffer until it completes.
            unsafe { self.queue.qp.post_recv(&request) }.map_err(|refused| refusal(refused.errno))
        })
    }

    /// Sends `range` of `buffer`. It waits for as long as the peer has no receive for it.
    pub fn send(&self, buffer: Buffer, range: impl RangeBounds<usize>) -> Operation {
        self.post(wr_opcode::SEND, buffer, range, [0; _], 0)
    }

    /// [`QueuePair::send`], with a number that the peer finds in [`Message::immediate`].
    pub fn send_with_immediate(
        &self,
        buffer: Buffer,
        range: impl RangeBounds<usize>,
        immediate: u32,
    ) -> Operation {
        self.post(wr_opcode::SEND_WITH_IMM, buffer, range, [0; _], immediate)
    }

    /// Writes `range` of `buffer` to the peer's memory.
    pub fn write(&self, buffer: Buffer, range: impl RangeBounds<usize>, to: Remote) -> Operation {
        self.post(wr_opcode::RDMA_WRITE, buffer, range, operands(to), 0)
    }

    /// [`QueuePair::write`], which then tells the peer by taking one of its receives.
    pub fn write_with_immediate(
        &self,
        buffer: Buffer,
        range: impl RangeBounds<usize>,
        to: Remote,
        immediate: u32,
    ) -> Operation {
        self.post(wr_opcode::RDMA_WRITE_WITH_IMM, buffer, range, operands(to), immediate)
    }

    /// Fills `range` of `buffer` from the peer's memory.
    pub fn read(&self, buffer: Buffer, range: impl RangeBounds<usize>, from: Remote) -> Operation {
        self.post(wr_opcode::RDMA_READ, buffer, range, operands(from), 0)
    }

    /// `operands` is the union `wr` of an `ibv_send_wr`.
    pub(super) fn post(
        &self,
        opcode: u32,
        buffer: Buffer,
        range: impl RangeBounds<usize>,
        operands: [u64; 4],
        immediate: u32,
    ) -> Operation {
        let sge = buffer.sge(range);
        let show = |message: Message| message.len;
        self.queue.start(buffer, sge, show, |wr_id, sge| {
            let request = ibv_send_wr {
                wr_id,
                sg_list: ptr::from_ref(sge).expose_provenance() as u64,
                num_sge: 1,
                opcode,
                send_flags: send_flags::SIGNALED,
                imm_data: immediate.to_be(),
                wr: operands,
                ..Default::default()
            };
            // SAFETY: the request has one valid SGE, and the queue keeps the buffer until it completes.
            unsafe { self.queue.qp.post_send(&request) }.map_err(|refused| refusal(refused.errno))
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.queue.close();
    }
}
