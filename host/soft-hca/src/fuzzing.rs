//! The body of the fabric's fuzzer: a peer whose messages, answers and records are nonsense.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arbitrary::{Result, Unstructured};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use verbring_abi::entry::{Completion, HEAD_WORDS, Head};
use verbring_abi::verbs::qp_attr_mask::*;
use verbring_abi::verbs::{
    access, ibv_ah_attr, ibv_qp_attr, ibv_sge, qp_state, qp_type, wr_opcode,
};
use verbring_host::hca::{Batch, Cq, CqSpec, Extent, Hca, Mr, Qp, QpSpec, Request};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};
use zerocopy::IntoBytes;

use crate::SoftHca;
use crate::spans::Payload;

const PAGE: u64 = 4096;
const RIGHTS: u32 = access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ;
const KINDS: [u32; 3] = [qp_type::RC, qp_type::UC, qp_type::UD];

/// An adapter with four pages, of which it lets only the second be written.
struct Side {
    qps: [Arc<dyn Qp>; 3],
    regions: [Box<dyn Mr>; 2],
    cq: Arc<dyn Cq>,
    memory: Arc<MmapRegion>,
    hca: SoftHca,
}

impl Side {
    fn new() -> Self {
        let hca = SoftHca::new().unwrap();
        let pd = hca.alloc_pd().unwrap();
        let cq = hca.create_cq(&CqSpec::new(64)).unwrap();
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("fuzzing", flags).unwrap());
        file.set_len(4 * PAGE).unwrap();
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        let memory = MmapRegion::from_file(FileOffset::new(file, 0), 4 * PAGE as usize);
        let memory = Arc::new(memory.unwrap());
        let regions = [(PAGE, RIGHTS), (2 * PAGE, access::REMOTE_READ)].map(|(start, rights)| {
            let extent = Extent::new(memory.clone(), start as usize, PAGE as usize).unwrap();
            hca.reg_mr(&pd, start, &[extent], rights).unwrap()
        });
        let cap = zerocopy::transmute!([16_u32, 16, 1, 1, 0]);
        let spec = |kind| QpSpec::new(pd.clone(), cq.clone(), cq.clone(), kind, cap);
        let qps = KINDS.map(|kind| hca.create_qp(&spec(kind)).unwrap());
        Self { qps, regions, cq, memory, hca }
    }

    fn connect(&self, index: usize, peer: &Self) {
        let attr = ibv_qp_attr {
            port_num: 1,
            path_mtu: 1,
            rnr_retry: 1,
            timeout: 1,
            qp_access_flags: RIGHTS,
            dest_qp_num: peer.qps[index].number(),
            ah_attr: ibv_ah_attr { dlid: peer.hca.0.node.lid, port_num: 1, ..Default::default() },
            ..Default::default()
        };
        let path = AV | PATH_MTU | DEST_QPN | RQ_PSN;
        let retries = TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC;
        let [init, receiving, sending] = [
            [ACCESS_FLAGS, path | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER, retries],
            [ACCESS_FLAGS, path, 0],
            [QKEY, 0, 0],
        ][index];
        for (qp_state, mask) in [
            (qp_state::RESET, 0),
            (qp_state::INIT, PKEY_INDEX | PORT | init),
            (qp_state::RTR, receiving),
            (qp_state::RTS, SQ_PSN | sending),
        ] {
            self.qps[index].modify(&ibv_qp_attr { qp_state, ..attr }, STATE | mask).unwrap();
        }
    }

    fn batch(&self, head: Head, length: u32) -> Batch {
        let mut batch = Batch::default();
        let lkey = self.regions[0].lkey();
        batch.push_plain(Head { body_len: 16, ..head }, ibv_sge { addr: PAGE, length, lkey });
        batch
    }
}

/// Mostly a length, an address or a key that means something.
fn word(input: &mut Unstructured, keys: [u32; 2]) -> Result<u64> {
    let small = *input.choose(&[0, 1, 8, 257, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE - 4, 2 * PAGE])?;
    let key = u64::from(*input.choose(&keys)?);
    match input.choose_index(8)? {
        0 => input.arbitrary(),
        1 => Ok(!small),
        2 => Ok(key),
        3..6 => Ok(key << 32 | small),
        _ => Ok(small),
    }
}

fn step(input: &mut Unstructured, victim: &Side, liar: &Side) -> Result<()> {
    let index = input.choose_index(KINDS.len())?;
    let segment = &liar.hca.0.node.segment;
    let qp = &victim.qps[index];
    let keys = liar.regions.each_ref().map(|region| region.lkey());
    let action = input.choose_index(16)?;
    let value = word(input, keys)?;
    let length = word(input, keys)?;
    match action {
        0 => victim.connect(index, liar),
        1..4 => _ = qp.post_recv(&victim.batch(Head::default(), length as u32)),
        4 if KINDS[index] != qp_type::UD => {
            let opcode = *input.choose(&[wr_opcode::SEND, wr_opcode::RDMA_WRITE])? as u8;
            let head = Head { opcode, remote_addr: value, rkey: keys[0], ..Head::default() };
            _ = qp.post_send(&victim.batch(head, length as u32));
        }
        5 => {
            let area = &segment.inboxes[0];
            let position = length % 8;
            let inbox = area.inbox();
            match input.choose_index(4)? {
                0 => area.verdicts[position as usize].store(input.arbitrary()?, Relaxed),
                1 => area.tickets_answered.0.store(value as u32, Relaxed),
                2 => inbox.refuse(position, inbox.head(position), input.arbitrary()?),
                _ => inbox.acknowledge(*input.choose(&[position, position, value])?),
            }
        }
        6 => {
            let region = &segment.regions[keys[0] as usize >> 8];
            let extent = &segment.extents[0];
            let wide = [&region.iova, &region.len, &region.start, &region.host, &extent.end];
            let wide = [&wide[..], &[&extent.file_offset, &extent.host]].concat();
            let narrow = [&region.first_extent, &region.extent_count, &region.parent, &region.qp];
            match input.arbitrary()? {
                true => input.choose(&wide)?.store(value, Relaxed),
                false => input.choose(&narrow)?.store(value as u32, Relaxed),
            }
        }
        7 => _ = victim.cq.poll(&mut [Completion::default(); 32]),
        8 | 9 => _ = victim.hca.progress(&mut || ()),
        _ => {
            let ends = u64::from(qp.number()) << 40 | u64::from(liar.qps[index].number()) << 16;
            let head = Head {
                opcode: *input.choose(&[2, 3, 1, 9, 0, 4, 5, 6, 7, 8, 0xfd, 0xfe, 0xff])?,
                flags: index as u8 ^ input.choose(&[0, 0, 0, 8, 0x40, 0x48, 3])?,
                body_len: *input.choose(&[32, 48, 0, 7, 16, 40, 48, 300, 4136, 16392])?,
                wr_id: ends ^ input.choose(&[0, 0, 1, 2, value])?,
                remote_addr: value,
                rkey: input.choose(&victim.regions)?.rkey() ^ input.choose(&[0, 0, 1, !0])?,
                imm_data: length as u32,
            };
            let epoch = liar.hca.0.node.qp(liar.qps[index].number()).epoch.load(Relaxed).into();
            let mut body = [epoch, length, PAGE, 0, PAGE, 0];
            for place in [3, 5, input.choose_index(6)?] {
                body[place] = word(input, keys)?;
            }
            let rest = body.into_iter().cycle().take(8 + head.extra_words());
            let words: Vec<u64> = head.to_words().into_iter().chain(rest).collect();
            let peer = liar.hca.0.fabric.peer(&liar.hca.0.node, victim.hca.0.node.lid).unwrap();
            let body = &words[HEAD_WORDS..].as_bytes()[..head.body_len.into()];
            match input.arbitrary()? {
                true => _ = peer.outbox.lock().push(head, body, Payload::EMPTY),
                false => _ = peer.outbox.lock().push_ticket(Request::first_in(&words).unwrap()),
            }
        }
    }
    Ok(())
}

/// Panics if the victim does, or writes outside its one writable region.
pub fn fabric(input: &[u8]) {
    let victim = Side::new();
    let liar = Side::new();
    let mut input = Unstructured::new(input);
    liar.memory.as_volatile_slice().write_slice(&[0xa5; 4 * PAGE as usize], 0).unwrap();
    for index in 0..KINDS.len() {
        victim.connect(index, &liar);
        liar.connect(index, &victim);
    }
    while !input.is_empty() && step(&mut input, &victim, &liar).is_ok() {}
    for _ in 0..64 {
        if !victim.hca.progress(&mut || ()) {
            break;
        }
    }
    let mut pages = [[0; PAGE as usize]; 4];
    victim.memory.as_volatile_slice().read_slice(pages.as_flattened_mut(), 0).unwrap();
    assert!([0, 2, 3].iter().all(|page| pages[*page] == [0; PAGE as usize]), "a stray write");
}

#[test]
fn a_lying_peer_does_no_harm() {
    verbring_testing::with_time_limit(|| verbring_testing::seeded_inputs(300, 2000, fabric));
}
