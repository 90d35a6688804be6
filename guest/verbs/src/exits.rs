//! Posting and polling through the legacy ports: one exit per call.

use core::mem::MaybeUninit;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_INLINE;
use verbring_abi::ports::{PollCq, PostRecv, PostSend};
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_wc};

use crate::handle::Handle;
use crate::link::Mailbox;
use crate::request::{Checked, List, Refused, WorkRequest};

/// What one request may take in a mailbox. Inline data is gathered behind a single element.
const LARGEST: usize = size_of::<ibv_send_wr>() + size_of::<ibv_sge>() + MAX_INLINE as usize;
const NEXT: u64 = core::mem::offset_of!(ibv_send_wr, next) as u64;
const _: () = assert!(NEXT as usize == core::mem::offset_of!(ibv_recv_wr, next));

/// Posts a list. It takes one exit unless it outgrows a mailbox.
pub(crate) fn post<W: WorkRequest>(
    qp: &Handle,
    rules: &Rules,
    mut list: List<W>,
) -> Result<(), Refused<W>> {
    let mut mailbox = qp.mailbox().map_err(|errno| list.refuse(errno))?;
    loop {
        let (start, [wr, bad_wr]) = (list, [(); 2].map(|()| mailbox.put(&0_u64)));
        let mut link = wr;
        let ended = loop {
            match list.first(rules) {
                Ok(Some(_)) if mailbox.room() < LARGEST => break None,
                Ok(Some(checked)) => {
                    let place = copy(&mut mailbox, &checked);
                    mailbox.set(link, &place);
                    (link, list) = (place + NEXT, checked.rest);
                }
                end => break Some(end.map(drop)),
            }
        };
        let (qp, wr) = (qp.get(), mailbox.get(wr));
        let code = match (wr, W::IS_SEND) {
            (0, _) => 0,
            (_, true) => mailbox.call(PostSend { qp, wr, bad_wr }),
            (_, false) => mailbox.call(PostRecv { qp, wr, bad_wr }),
        };
        if code != 0 {
            let (bad, mut place, mut original) = (mailbox.get::<u64>(bad_wr), wr, start);
            while let (true, Some(checked)) = (place != bad, original.first(rules)?) {
                (place, original) = (mailbox.get(place + NEXT), checked.rest);
            }
            return Err(original.refuse(Errno(code)));
        }
        match ended {
            Some(outcome) => return outcome,
            None => mailbox.clear(),
        }
    }
}

fn copy<W: WorkRequest>(mailbox: &mut Mailbox, checked: &Checked<W>) -> u64 {
    let (sg_list, count) = if checked.head.is_inline() && checked.head.body_len > 0 {
        let length = u32::from(checked.head.body_len);
        let addr = mailbox.reserve(length as usize);
        checked.inline_data().fold(addr, |place, piece| {
            mailbox.set(place, piece);
            place + piece.len() as u64
        });
        (mailbox.put(&ibv_sge { addr, length, lkey: 0 }), 1)
    } else {
        (mailbox.put(checked.sges()), checked.sges().len() as i32)
    };
    mailbox.put(&checked.request.relinked(sg_list, count))
}

pub(crate) fn poll(cq: &Handle, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize, Errno> {
    let mut mailbox = cq.mailbox()?;
    let most = mailbox.room() / size_of::<ibv_wc>();
    let wc = mailbox.reserve(most * size_of::<ibv_wc>());
    let mut done = 0;
    for room in out.chunks_mut(most) {
        let count = match mailbox.call(PollCq { cq: cq.get(), num_entries: room.len() as i32, wc })
        {
            negated @ ..0 if done == 0 => return Err(Errno(-negated)),
            count => count.max(0) as usize,
        };
        for (completion, place) in room[..count].iter_mut().zip((wc..).step_by(size_of::<ibv_wc>()))
        {
            completion.write(mailbox.get(place));
        }
        done += count;
        if count < room.len() {
            break;
        }
    }
    Ok(done)
}
