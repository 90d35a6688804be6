//! Completion queues. Every CQ is an `ibv_cq_ex` internally, even one from `ibv_create_cq`.

use core::ffi::{c_int, c_void};
use core::mem::{ManuallyDrop, MaybeUninit};
use core::{mem, slice};

use verbring_abi::Errno;
use verbring_abi::verbs::{
    cq_flags, cq_init_mask, ibv_cq, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_wc, wc_fields,
};
use verbring_guest::Completion;
use verbring_guest::raw::{self, CqInit};

use crate::context::Context;
use crate::events::{self, Channel};
use crate::mutex::{Mutex, resume};
use crate::object::{Object, code, pointer, set_errno};

/// The whole of `struct ibv_cq_ex`.
#[repr(C)]
pub struct Shown {
    pub cq: ibv_cq_ex,
    functions: [*const (); 18],
}

pub struct Queue {
    pub raw: raw::Cq,
    /// Locked from a successful `ibv_start_poll` until `ibv_end_poll`.
    current: Mutex<Completion>,
}

pub type Cq = Object<Shown, Queue>;

macro_rules! reader {
    (|$entry:ident| -> $type:ty $body:block) => {{
        unsafe extern "C" fn read(cq: &Cq) -> $type {
            // SAFETY: by the verb's contract, this thread's `ibv_start_poll` succeeded and left the
            // mutex locked.
            let $entry = unsafe { resume(&cq.current) };
            $body
        }
        read as *const ()
    }};
}

fn functions() -> [*const (); 18] {
    [
        start_poll as _,
        next_poll as _,
        end_poll as _,
        reader!(|entry| -> u32 { entry.wc.opcode }),
        reader!(|entry| -> u32 { entry.wc.vendor_err }),
        reader!(|entry| -> u32 { entry.wc.byte_len }),
        reader!(|entry| -> u32 { entry.wc.imm_data }),
        reader!(|entry| -> u32 { entry.wc.qp_num }),
        reader!(|entry| -> u32 { entry.wc.src_qp }),
        reader!(|entry| -> u32 { entry.wc.wc_flags }),
        reader!(|entry| -> u32 { entry.wc.slid.into() }),
        reader!(|entry| -> u8 { entry.wc.sl }),
        reader!(|entry| -> u8 { entry.wc.dlid_path_bits }),
        reader!(|entry| -> u64 { entry.timestamp }),
        reader!(|entry| -> u16 { entry.wc.cvlan }),
        reader!(|entry| -> u32 { entry.flow_tag }),
        // Tag matching and wall-clock time are not supported, so they have no readers.
        core::ptr::null(),
        core::ptr::null(),
    ]
}

pub unsafe extern "C" fn create_extended(context: &Context, init: &ibv_cq_init_attr_ex) -> *mut Cq {
    pointer(|| {
        let ibv_cq_init_attr_ex { cq_context, channel, .. } = *init;
        let flags = if init.comp_mask & cq_init_mask::FLAGS == 0 { 0 } else { init.flags };
        if init.comp_vector != 0 || init.comp_mask & !(cq_init_mask::FLAGS | cq_init_mask::PD) != 0
        {
            return Err(Errno::EINVAL);
        }
        if init.comp_mask & cq_init_mask::PD != 0
            || flags & !(cq_flags::SINGLE_THREADED | cq_flags::IGNORE_OVERRUN) != 0
        {
            return Err(Errno::EOPNOTSUPP);
        }
        let mut spec = CqInit::default();
        // SAFETY: by the verb's contract, `channel` is null or a live completion channel.
        spec.channel = unsafe { Channel::at(channel) }.ok().map(|channel| &channel.0);
        spec.entries = init.cqe;
        spec.ignore_overrun = flags & cq_flags::IGNORE_OVERRUN != 0;
        // A plain queue has every standard field, on any adapter.
        if spec.ignore_overrun || init.wc_flags & !u64::from(wc_fields::STANDARD) != 0 {
            spec.fields = init.wc_flags;
        }
        let raw = context.raw.create_cq_with(&spec)?;
        let cq = ibv_cq {
            context: context.address(),
            channel,
            cq_context,
            cqe: raw.capacity() as i32,
            ..ibv_cq::default()
        };
        let shown = Shown { cq: ibv_cq_ex { cq, ..ibv_cq_ex::default() }, functions: functions() };
        let current = Mutex::new(Completion::default());
        Ok(events::register(raw.id(), Object::new(shown, Queue { raw, current })))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: &Context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut Channel,
    vector: c_int,
) -> *mut Cq {
    let cqe = entries as u32;
    let cq_context = cq_context as u64;
    let channel = channel as u64;
    let comp_vector = vector as u32;
    let init = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    // SAFETY: by the verb's contract, `channel` is null or a live completion channel.
    unsafe { create_extended(context, &init) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: &Cq, entries: c_int) -> c_int {
    code(cq.raw.resize(entries as u32).map(|()| {
        // SAFETY: the field is in bounds, and the program only reads it.
        unsafe { (*cq.shown.get()).cq.cq.cqe = cq.raw.capacity() as i32 };
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *mut Cq) -> c_int {
    // SAFETY: by the verb's contract, this library created `cq` and no other thread is using it.
    unsafe { Object::destroy(cq, |cq| events::destroy(cq.raw.id(), || cq.raw.destroy())) }
}

pub extern "C" fn notify(cq: &Cq, solicited_only: c_int) -> c_int {
    code(cq.raw.notify(solicited_only != 0))
}

/// `ibv_poll_cq`. That is an inline function in the program, which calls this through the table in
/// `context`.
pub unsafe extern "C" fn poll(cq: &Cq, room: c_int, out: *mut MaybeUninit<ibv_wc>) -> c_int {
    if room <= 0 {
        return 0;
    }
    // SAFETY: by the verb's contract, `out` has space for `room` completions.
    let out = unsafe { slice::from_raw_parts_mut(out, room as usize) };
    cq.raw.poll(out).map_or_else(|errno| -set_errno(errno), |found| found.len() as c_int)
}

fn advance(cq: &Cq, current: &mut Completion) -> c_int {
    match cq.raw.poll_extended(&mut [MaybeUninit::uninit()]) {
        Ok(&mut [next]) => {
            *current = next;
            // SAFETY: the program reads these fields only on the thread that holds the lock.
            unsafe {
                (*cq.shown.get()).cq.status = next.wc.status;
                (*cq.shown.get()).cq.wr_id = next.wc.wr_id;
            }
            0
        }
        Ok(_) => libc::ENOENT,
        Err(errno) => errno.0,
    }
}

extern "C" fn start_poll(cq: &Cq, comp_mask: Option<&u32>) -> c_int {
    if comp_mask.is_some_and(|mask| *mask != 0) {
        return libc::EINVAL;
    }
    let mut current = cq.current.lock();
    let outcome = advance(cq, &mut current);
    if outcome == 0 {
        mem::forget(current);
    }
    outcome
}

unsafe extern "C" fn next_poll(cq: &Cq) -> c_int {
    // SAFETY: by the verb's contract, this thread's `ibv_start_poll` succeeded and left the mutex
    // locked.
    let mut current = unsafe { resume(&cq.current) };
    advance(cq, &mut current)
}

unsafe extern "C" fn end_poll(cq: &Cq) {
    // SAFETY: by the verb's contract, this thread's `ibv_start_poll` succeeded and left the mutex
    // locked.
    drop(ManuallyDrop::into_inner(unsafe { resume(&cq.current) }));
}
