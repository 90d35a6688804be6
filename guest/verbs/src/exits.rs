//! Posting and polling through the legacy ports: one exit per call.

use core::mem::MaybeUninit;

use verbring_abi::Errno;
use verbring_abi::entry::MAX_INLINE;
use verbring_abi::validate::Rules;
use verbring_abi::verbs::{ibv_recv_wr, ibv_send_wr, ibv_sge};
use zerocopy::FromBytes;

use crate::Transport;
use crate::host::Mailbox;
use crate::request::{Checked, List, Refused, WorkRequest};

/// The most bytes that one work request takes in a mailbox. Inline data is gathered into one SGE.
const LARGEST: usize = size_of::<ibv_send_wr>() + size_of::<ibv_sge>() + MAX_INLINE as usize;
const NEXT: u64 = core::mem::offset_of!(ibv_send_wr, next) as u64;
const _: () = assert!(NEXT as usize == core::mem::offset_of!(ibv_recv_wr, next));

/// Copies a list into the mailbox and posts it with `call`, which is given `wr` and `bad_wr`. That
/// takes one exit, or several if the list does not fit in the mailbox.
pub(crate) fn post<W: WorkRequest>(
    mailbox: &mut Mailbox,
    rules: &Rules,
    list: List<W>,
    mut call: impl FnMut(&mut Mailbox, u64, u64) -> i32,
) -> Result<(), Refused<W>> {
    let mut rest = Some(list);
    while let Some(start) = rest {
        mailbox.clear();
        let first = mailbox.put(&0_u64);
        let bad_wr = mailbox.put(&0_u64);
        let mut next_field = first;
        let mut outcome = Ok(());
        while let Some(list) = rest.filter(|_| outcome.is_ok() && mailbox.room() >= LARGEST) {
            match list.check(rules, Transport::Exit) {
                Ok(checked) => {
                    let place = copy(mailbox, &checked);
                    mailbox.set(next_field, &place);
                    next_field = place + NEXT;
                    rest = list.rest();
                }
                Err(errno) => outcome = Err(list.refuse(errno)),
            }
        }
        let wr = mailbox.get(first);
        if let Err(errno) = Errno::check(if wr == 0 { 0 } else { call(mailbox, wr, bad_wr) }) {
            let bad: u64 = mailbox.get(bad_wr);
            let places = core::iter::successors(Some(wr), |place| {
                Some(mailbox.get(place + NEXT)).filter(|next| *next != 0)
            });
            let refused = start.iter().zip(places).find(|(_, place)| *place == bad);
            return Err(refused.map_or(start, |(list, _)| list).refuse(errno));
        }
        outcome?;
    }
    Ok(())
}

fn copy<W: WorkRequest>(mailbox: &mut Mailbox, checked: &Checked<W>) -> u64 {
    let length: usize = checked.inline_data().map(<[u8]>::len).sum();
    let (sg_list, count) = if length > 0 {
        let addr = mailbox.reserve(length);
        checked.inline_data().fold(addr, |place, piece| {
            mailbox.set(place, piece);
            place + piece.len() as u64
        });
        (mailbox.put(&ibv_sge { addr, length: length as u32, lkey: 0 }), 1)
    } else {
        (mailbox.put(checked.sges()), checked.sges().len() as i32)
    };
    mailbox.put(&checked.request.with_list(sg_list, count))
}

/// Polls with `call`, which is given the number of entries and their address in the mailbox.
pub(crate) fn poll<T: FromBytes>(
    mailbox: &mut Mailbox,
    out: &mut [MaybeUninit<T>],
    call: impl Fn(&mut Mailbox, i32, u64) -> i32,
) -> Result<usize, Errno> {
    let most = mailbox.room() / size_of::<T>();
    let first = mailbox.reserve(most * size_of::<T>());
    let mut done = 0;
    for room in out.chunks_mut(most) {
        let count = match call(mailbox, room.len() as i32, first) {
            negated @ ..0 if done == 0 => return Err(Errno(-negated)),
            count => count.max(0) as usize,
        };
        for (completion, place) in room[..count].iter_mut().zip((first..).step_by(size_of::<T>())) {
            completion.write(mailbox.get(place));
        }
        done += count;
        if count < room.len() {
            break;
        }
    }
    Ok(done)
}
