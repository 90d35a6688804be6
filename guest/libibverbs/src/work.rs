//! The `ibv_wr_*` verbs. They build an ordinary list, which is posted whole or not at all.

use alloc::vec::Vec;
use core::ffi::{c_int, c_void};
use core::mem::{self, ManuallyDrop};
use core::{ptr, slice};

use verbring_abi::Errno;
use verbring_abi::entry::{MAX_INLINE, MAX_SGE};
use verbring_abi::verbs::{ibv_mw_bind_info, ibv_qp, ibv_send_wr, ibv_sge, send_flags, wr_opcode};

use crate::mutex::{Guard, resume};
use crate::object::code;
use crate::qp::Qp;

/// `struct ibv_qp_ex`.
#[repr(C)]
pub struct Shown {
    pub qp: ibv_qp,
    comp_mask: u64,
    wr_id: u64,
    wr_flags: u32,
    functions: [*const (); 21],
}

impl Shown {
    pub fn new(qp: ibv_qp) -> Self {
        let functions = [
            compare_and_swap as _,
            fetch_and_add as _,
            bind as _,
            invalidate as _,
            read as _,
            write as _,
            write_with_immediate as _,
            send as _,
            send_with_immediate as _,
            send_with_invalidate as _,
            send_segmented as _,
            set_address as _,
            set_shared_queue as _,
            set_inline as _,
            set_inline_list as _,
            set_element as _,
            set_list as _,
            start as _,
            complete as _,
            abort as _,
            atomic_write as _,
        ];
        Self { qp, comp_mask: 0, wr_id: 0, wr_flags: 0, functions }
    }
}

/// The work requests built since `ibv_wr_start`. The vectors may move as they grow, so until `link`
/// runs, `sg_list` is an index into `sges`, and an inline SGE's address is an offset into `data`.
#[derive(Default)]
pub struct Batch {
    requests: Vec<ibv_send_wr>,
    sges: Vec<ibv_sge>,
    data: Vec<u8>,
    invalid: bool,
}

impl Batch {
    fn change_last(&mut self, change: impl FnOnce(&mut ibv_send_wr)) {
        self.invalid |= self.requests.last_mut().map(change).is_none();
    }

    fn set_list(&mut self, sges: &[ibv_sge], flags: u32) {
        let first = self.sges.len() as u64;
        self.sges.extend_from_slice(sges);
        self.change_last(|wr| {
            wr.sg_list = first;
            wr.num_sge = sges.len() as i32;
            wr.send_flags = wr.send_flags & !send_flags::INLINE | flags;
        });
    }

    fn link(&mut self) -> *const ibv_send_wr {
        let mut next = ptr::null();
        for wr in self.requests.iter_mut().rev() {
            let list = &mut self.sges[wr.sg_list as usize..][..wr.num_sge as usize];
            if wr.send_flags & send_flags::INLINE != 0 {
                list[0].addr += self.data.as_ptr().expose_provenance() as u64;
            }
            wr.sg_list = list.as_ptr().expose_provenance() as u64;
            wr.next = next as u64;
            next = ptr::from_ref(wr);
        }
        next
    }
}

/// # Safety
///
/// The caller must be between `ibv_wr_start` and the end of that batch.
unsafe fn batch(qp: &Qp) -> ManuallyDrop<Guard<'_, Batch>> {
    // SAFETY: `start` left the lock held.
    unsafe { resume(qp.batch.as_ref().expect("an extended queue pair")) }
}

/// # Safety
///
/// As for [`batch`].
unsafe fn begin(qp: &Qp, opcode: u32, request: ibv_send_wr) {
    // SAFETY: the caller is inside a batch, so it holds the lock and no other thread writes `wr_id`
    // or `wr_flags`.
    unsafe {
        let wr_id = (*qp.shown.get()).wr_id;
        let flags = (*qp.shown.get()).wr_flags;
        batch(qp).requests.push(ibv_send_wr {
            wr_id,
            opcode,
            send_flags: flags & !send_flags::INLINE,
            ..request
        });
    }
}

macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),*) $opcode:ident { $($fields:tt)* })*) => {$(
        unsafe extern "C" fn $name(qp: &Qp, $($argument: $type),*) {
            // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
            unsafe { begin(qp, wr_opcode::$opcode, ibv_send_wr { $($fields)* ..ibv_send_wr::default() }) }
        }
    )*};
}

operations! {
    compare_and_swap(key: u32, to: u64, old: u64, new: u64) ATOMIC_CMP_AND_SWP
        { wr: [to, old, new, key.into()], }
    fetch_and_add(key: u32, to: u64, add: u64) ATOMIC_FETCH_AND_ADD { wr: [to, add, 0, key.into()], }
    bind(mw: u64, mw_rkey: u32, info: &ibv_mw_bind_info) BIND_MW { mw, mw_rkey, bind_info: *info, }
    invalidate(imm_data: u32) LOCAL_INV { imm_data, }
    read(key: u32, from: u64) RDMA_READ { wr: [from, key.into(), 0, 0], }
    write(key: u32, to: u64) RDMA_WRITE { wr: [to, key.into(), 0, 0], }
    write_with_immediate(key: u32, to: u64, imm_data: u32) RDMA_WRITE_WITH_IMM
        { wr: [to, key.into(), 0, 0], imm_data, }
    send() SEND {}
    send_with_immediate(imm_data: u32) SEND_WITH_IMM { imm_data, }
    send_with_invalidate(imm_data: u32) SEND_WITH_INV { imm_data, }
}

unsafe extern "C" fn atomic_write(qp: &Qp, key: u32, to: u64, word: *const u8) {
    // SAFETY: by the verb's contract, a batch is open and `word` has 8 readable bytes.
    unsafe {
        begin(
            qp,
            wr_opcode::ATOMIC_WRITE,
            ibv_send_wr { wr: [to, key.into(), 0, 0], ..ibv_send_wr::default() },
        );
        set_inline(qp, word, 8);
    }
}

/// TSO is not supported, and no queue pair can be created with it. This makes the batch fail.
unsafe extern "C" fn send_segmented(qp: &Qp, _header: *mut c_void, _len: u16, _segment: u16) {
    // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
    unsafe { batch(qp) }.invalid = true;
}

unsafe extern "C" fn set_address(qp: &Qp, ah: u64, number: u32, qkey: u32) {
    // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
    unsafe { batch(qp) }
        .change_last(|wr| wr.wr = [ah, u64::from(qkey) << 32 | u64::from(number), 0, 0]);
}

unsafe extern "C" fn set_shared_queue(qp: &Qp, number: u32) {
    // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
    unsafe { batch(qp) }.change_last(|wr| wr.remote_srqn = number);
}

/// `struct ibv_data_buf`.
#[repr(C)]
struct Piece(*const u8, usize);

unsafe extern "C" fn set_inline(qp: &Qp, data: *const u8, len: usize) {
    // SAFETY: by the verb's contract, a batch is open and `data` has `len` readable bytes.
    unsafe { set_inline_list(qp, 1, &Piece(data, len)) }
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, pieces: *const Piece) {
    // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
    let mut batch = unsafe { batch(qp) };
    let first = batch.data.len();
    for index in 0..count {
        // SAFETY: by the verb's contract, `pieces` has `count` elements.
        match unsafe { &*pieces.add(index) } {
            Piece(_, 0) => {}
            Piece(_, len) if *len > MAX_INLINE as usize - (batch.data.len() - first) => {
                batch.invalid = true
            }
            Piece(data, len) => {
                // SAFETY: by the verb's contract, `data` points to `len` readable bytes.
                batch.data.extend_from_slice(unsafe { slice::from_raw_parts(*data, *len) })
            }
        }
    }
    let element =
        ibv_sge { addr: first as u64, length: (batch.data.len() - first) as u32, lkey: 0 };
    batch.set_list(&[element], send_flags::INLINE);
}

unsafe extern "C" fn set_element(qp: &Qp, lkey: u32, addr: u64, length: u32) {
    // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
    unsafe { batch(qp) }.set_list(&[ibv_sge { addr, length, lkey }], 0);
}

unsafe extern "C" fn set_list(qp: &Qp, count: usize, sges: *const ibv_sge) {
    // SAFETY: by the verb's contract, a batch is open and `sges` has `count` elements.
    unsafe {
        match count {
            0 => batch(qp).set_list(&[], 0),
            _ if count > MAX_SGE as usize => batch(qp).invalid = true,
            _ => batch(qp).set_list(slice::from_raw_parts(sges, count), 0),
        }
    }
}

extern "C" fn start(qp: &Qp) {
    mem::forget(qp.batch.as_ref().expect("an extended queue pair").lock());
}

unsafe extern "C" fn complete(qp: &Qp) -> c_int {
    // SAFETY: by the verb's contract a batch is open, and `link` turns the batch's indices into
    // valid pointers.
    code(unsafe {
        let outcome = match &mut **batch(qp) {
            Batch { invalid: true, .. } => Err(Errno::EINVAL),
            batch => qp.raw.post_send_all(batch.link()),
        };
        abort(qp);
        outcome
    })
}

unsafe extern "C" fn abort(qp: &Qp) {
    // SAFETY: by the verb's contract, this thread has opened a batch with `ibv_wr_start`.
    let mut batch = ManuallyDrop::into_inner(unsafe { batch(qp) });
    batch.requests.clear();
    batch.sges.clear();
    batch.data.clear();
    batch.invalid = false;
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: &Qp) -> Option<&Qp> {
    qp.batch.is_some().then_some(qp)
}
