//! Work queues, their tables, and what their completions say.

use verbring_fixture::{End, Wr};
use verbring_guest::raw::{IndirectionTable, Qp, QpInit, Rss, Wq};
use verbring_guest::verbs::wc_status::{SUCCESS, WR_FLUSH_ERR};
use verbring_guest::verbs::wq_attr_mask::{CURR_STATE, FLAGS, STATE};
use verbring_guest::verbs::wq_flags::CVLAN_STRIPPING;
use verbring_guest::verbs::wq_state::{ERR, RDY, RESET};
use verbring_guest::verbs::{
    ibv_recv_wr, ibv_wq_attr, qp_create_flags, qp_type, rx_hash_fields, rx_hash_function,
};
use verbring_guest::{Errno, Transport};

use crate::alone;
use crate::frame::*;
use crate::port::Port;

/// With this key, the hash of an address from 0.0.0.0 to 0.0.0.3 ends in the same two bits.
const KEY: [u8; 40] = {
    let mut key = [0; 40];
    key[7] = 0x0a;
    key
};

fn enter(queue: &Wq, wq_state: u32) -> Result<(), Errno> {
    queue.modify(&ibv_wq_attr { attr_mask: STATE, wq_state, ..Default::default() })
}

fn ready_queue(end: &End, flags: u32) -> Wq {
    let queue = end.pd.create_wq(&end.receives.cq, (4, 1), flags).unwrap();
    enter(&queue, RDY).unwrap();
    queue
}

fn post(end: &End, queue: &Wq, wr_id: u64) {
    let sge = end.at(0..200).sge();
    let sg_list = (&raw const sge).expose_provenance() as u64;
    let request = ibv_recv_wr { wr_id, sg_list, num_sge: 1, ..Default::default() };
    // SAFETY: the request is whole, and registered memory is never freed.
    unsafe { queue.post_recv(&raw const request) }.unwrap();
}

fn scaled(end: &End, table: &IndirectionTable, key: &[u8], fields: u64) -> Result<Qp, Errno> {
    let mut init = QpInit::default();
    init.kind = qp_type::RAW_PACKET;
    init.rss = Some(Rss { table, function: rx_hash_function::TOEPLITZ as u8, key, fields });
    end.pd.create_qp(&init)
}

#[test]
fn the_hash_picks_the_queue_and_the_completion_names_it() {
    alone(|| {
        for transport in [Transport::Ring, Transport::Exit] {
            let (sender, receiver) = (Port::on(transport), Port::on(transport));
            let (from, end) = (sender.queue(&[]), receiver.empty_queue(&[]).end);
            let queues = [(); 4].map(|()| ready_queue(&end, 0));
            let table = end.context.create_indirection_table(&queues.each_ref()).unwrap();
            let qp = scaled(&end, &table, &KEY, rx_hash_fields::SRC_IPV4.into()).unwrap();
            let _flow = qp.create_flow(&Rule::normal().tag(9).bytes()).unwrap();
            let of = |source| Frame { source, ..IPV4 };
            let sources: [&[u8]; 4] = [&[0; 4], &[0, 0, 0, 1], &[0, 0, 0, 2], &[0, 0, 0, 3]];
            // A frame that has none of the fields goes to the first queue.
            let cases = sources.map(of).into_iter().zip([0, 1, 2, 3]).chain([(IPV6, 0)]);
            for (frame, index) in cases {
                post(&end, &queues[index], 7);
                from.send(&frame.bytes());
                let found = end.receives.take_extended();
                let expected = (SUCCESS, queues[index].number(), 9);
                assert_eq!((found.wc.status, found.wc.qp_num, found.flow_tag), expected);
                end.at(0..frame.bytes().len()).expect(&frame.bytes());
            }
        }
    });
}

#[test]
fn a_vlan_tag_is_stripped_on_request_and_reported() {
    alone(|| {
        let (sender, receiver) = (Port::new(), Port::new());
        let (from, mut end) = (sender.queue(&[]), receiver.empty_queue(&[]).end);
        let tagged = Frame { vlan: Some(0xa123), ..IPV4 };
        let expect = |end: &End, sent: Frame, arrived: Frame, cvlan| {
            from.send(&sent.bytes());
            let (wc, bytes) = (end.receives.take_extended().wc, arrived.bytes());
            assert_eq!((wc.status, wc.byte_len as usize, wc.cvlan), (SUCCESS, bytes.len(), cvlan));
            end.at(0..bytes.len()).expect(&bytes);
        };

        let queue = ready_queue(&end, CVLAN_STRIPPING);
        let table = end.context.create_indirection_table(&[&queue]).unwrap();
        let qp = scaled(&end, &table, &KEY, 0).unwrap();
        let flow = qp.create_flow(&Rule::normal().bytes()).unwrap();
        (0..3).for_each(|id| post(&end, &queue, id));
        expect(&end, tagged, IPV4, 0xa123);
        expect(&end, IPV4, IPV4, 0);
        let off =
            ibv_wq_attr { attr_mask: FLAGS, flags_mask: CVLAN_STRIPPING, ..Default::default() };
        queue.modify(&off).unwrap();
        expect(&end, tagged, tagged, 0);
        drop(flow);

        let mut init =
            QpInit::new(&end.sends.cq, &end.receives.cq, qp_type::RAW_PACKET, end.qp.cap());
        init.create_flags = qp_create_flags::CVLAN_STRIPPING;
        end.qp = end.pd.create_qp(&init).unwrap();
        end.connect(end.address());
        let _flow = end.qp.create_flow(&Rule::normal().bytes()).unwrap();
        end.receive(0, [end.at(0..200)]);
        expect(&end, tagged, IPV4, 0xa123);
    });
}

#[test]
fn a_work_queue_follows_its_states() {
    alone(|| {
        let port = Port::new();
        let end = port.empty_queue(&[]).end;
        let queue = end.pd.create_wq(&end.receives.cq, (4, 1), 0).unwrap();
        let table = end.context.create_indirection_table(&[&queue]).unwrap();
        let qp = scaled(&end, &table, &KEY, 0).unwrap();
        let _flow = qp.create_flow(&Rule::normal().bytes()).unwrap();
        let send = || {
            end.at(200..260).at(0..6).set(&port.mac());
            end.post([Wr::send(0, [end.at(200..260)])]);
            end.sends.expect(0, SUCCESS);
        };
        send();
        assert_eq!(port.counts().no_receive, 1);
        assert_eq!(enter(&queue, ERR), Err(Errno::EINVAL));
        let mistaken =
            ibv_wq_attr { attr_mask: CURR_STATE, curr_wq_state: RDY, ..Default::default() };
        assert_eq!(queue.modify(&mistaken), Err(Errno::EINVAL));

        enter(&queue, RDY).unwrap();
        (1..3).for_each(|id| post(&end, &queue, id));
        enter(&queue, ERR).unwrap();
        end.receives.expect_all(1..3, WR_FLUSH_ERR);
        assert_eq!(enter(&queue, RDY), Err(Errno::EINVAL));
        enter(&queue, RESET).unwrap();
        enter(&queue, RDY).unwrap();
        post(&end, &queue, 3);
        send();
        end.receives.expect(3, SUCCESS);
    });
}

#[test]
fn what_the_hash_and_the_queues_lack_is_refused() {
    alone(|| {
        let port = Port::new();
        let end = port.empty_queue(&[]).end;
        let table = end.context.create_indirection_table(&[&ready_queue(&end, 0)]).unwrap();
        assert_eq!(scaled(&end, &table, &KEY[..39], 1).err(), Some(Errno::EINVAL));
        assert_eq!(scaled(&end, &table, &KEY, 1 << 8).err(), Some(Errno::EOPNOTSUPP));
        assert_eq!(end.pd.create_wq(&end.receives.cq, (4, 1), 2).err(), Some(Errno::EOPNOTSUPP));
    });
}
