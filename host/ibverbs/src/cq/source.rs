//! Creates and polls the provider's CQ, which is either an `ibv_cq` or an `ibv_cq_ex`.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use verbring_abi::Errno;
use verbring_abi::entry::Completion;
use verbring_abi::verbs::{
    cq_flags, cq_init_mask, ibv_cq, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_wc, wc_fields, wc_opcode,
    wc_status,
};
use verbring_host::hca::{Batch, CqSpec};

use super::Alert;
use super::overrun::GapGuard;
use crate::context::{Context, Owned, provided};
use crate::library::{Object, done};
use crate::operations::Polling;

pub struct Source {
    pub queue: Owned<ibv_cq>,
    /// For an extended queue, its functions and the fields that it reports.
    extended: Option<(Polling, u32)>,
    /// Kept zeroed between polls. A provider writes only the valid fields of a completion, and the
    /// others would otherwise leak old contents to the guest.
    buffer: Vec<ibv_wc>,
    pub alert: Arc<Alert>,
    gap_guard: GapGuard,
    /// No more entries will come, because the CQ or the device has failed.
    pub has_ended: bool,
    /// Whether an interrupt will show that a receive was solicited. If not, every receive counts as
    /// solicited.
    pub interrupt_tells: bool,
    /// A receive completion has been polled that a later interrupt may show to be solicited.
    pub has_unmarked_receives: bool,
}

impl Source {
    pub fn new(context: &Arc<Context>, spec: &CqSpec, alert: Arc<Alert>) -> Result<Self, Errno> {
        let verbs = context.verbs;
        let raw = context.device.raw;
        let channel = context.listener.channel;
        let (queue, extended) = if spec.fields == 0 && !spec.ignore_overrun {
            // SAFETY: the context and the channel exist.
            let create =
                || unsafe { (verbs.ibv_create_cq)(raw, spec.entries, null_mut(), channel, 0) };
            // SAFETY: `ibv_destroy_cq` is the destructor for what `ibv_create_cq` returns.
            (unsafe { context.create(verbs.ibv_destroy_cq, create) }?, None)
        } else {
            let create = provided(context.extended.create_cq_ex)?;
            let (always, with_timestamps) = context.provider.missing_fields;
            let missing =
                if spec.fields & wc_fields::TIMESTAMP == 0 { always } else { with_timestamps };
            // A guest may read any standard field, so ask for all that the provider can report.
            let fields = wc_fields::STANDARD & !missing | spec.standard_fields | spec.fields;
            let init = ibv_cq_init_attr_ex {
                cqe: spec.entries,
                channel: channel.address(),
                wc_flags: fields.into(),
                comp_mask: if spec.ignore_overrun { cq_init_mask::FLAGS } else { 0 },
                flags: if spec.ignore_overrun { cq_flags::IGNORE_OVERRUN } else { 0 },
                ..Default::default()
            };
            // SAFETY: the context and the channel exist, and `ibv_destroy_cq` also destroys an
            // extended CQ. In C's `ibv_cq_ex`, the polling functions come right after the fields
            // that our `ibv_cq_ex` declares.
            unsafe {
                let queue =
                    context.create(verbs.ibv_destroy_cq, || create(raw, &mut init.into()))?;
                let functions = queue.raw.cast::<ibv_cq_ex>().as_ptr().add(1).cast::<Polling>();
                (queue, Some((functions.read(), fields)))
            }
        };
        Ok(Self {
            gap_guard: GapGuard::new(capacity_of(&queue) as usize),
            queue,
            extended,
            buffer: vec![ibv_wc::default(); Batch::CAPACITY],
            alert,
            has_ended: false,
            interrupt_tells: false,
            has_unmarked_receives: false,
        })
    }

    #[inline]
    pub fn capacity(&self) -> u32 {
        capacity_of(&self.queue)
    }

    pub fn resize(&mut self, entries: u32) -> Result<(), Errno> {
        // SAFETY: the queue exists.
        done(|| unsafe { (self.queue.context.verbs.ibv_resize_cq)(self.queue.raw, entries) })?;
        self.gap_guard.resize(self.capacity() as usize);
        Ok(())
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.queue.context.listener.is_gone()
    }

    /// Fills all of `out` unless the queue runs empty or ends, and returns the number of entries.
    #[inline]
    pub fn poll(&mut self, out: &mut [Completion]) -> usize {
        if self.has_ended {
            return 0;
        }
        // Check for failure before polling, so that completions from before the failure are still
        // delivered.
        let failed = self.alert.overrun.load(SeqCst) || self.is_gone();
        let count = match self.extended {
            None => self.poll_plain(out),
            Some((functions, fields)) => self.poll_extended(&functions, fields, out),
        };
        let emptied = count < out.len();
        self.has_ended |= failed && emptied;
        let count = self.stop_at_gap(count, emptied);
        for entry in &mut out[..count] {
            let ibv_wc { wr_id, status, vendor_err, qp_num, opcode, .. } = entry.wc;
            if status == wc_status::SUCCESS {
                let is_receive = opcode & wc_opcode::RECV != 0;
                entry.solicited = (is_receive && !self.interrupt_tells).into();
                self.has_unmarked_receives |= is_receive && self.interrupt_tells;
            } else {
                *entry = ibv_wc { wr_id, status, vendor_err, qp_num, ..ibv_wc::default() }.into();
            }
        }
        count
    }

    /// Returns how many of the `count` entries just polled are certain to come before any overrun.
    #[inline]
    fn stop_at_gap(&mut self, count: usize, emptied: bool) -> usize {
        let capacity = self.capacity() as usize;
        let has_overrun = || {
            self.queue.context.listener.take_asynchronous_events();
            self.alert.overrun.load(SeqCst)
        };
        let admitted = self.gap_guard.admit(count, emptied, capacity, has_overrun);
        self.has_ended |= admitted < count;
        admitted
    }

    #[inline]
    fn poll_plain(&mut self, out: &mut [Completion]) -> usize {
        let mut count = 0;
        for room in out.chunks_mut(Batch::CAPACITY) {
            let poll = self.queue.context.basic.poll_cq;
            let first = self.buffer.as_mut_ptr();
            // SAFETY: the queue exists, and the buffer has that many entries.
            let found = unsafe { poll(self.queue.raw, room.len() as i32, first) };
            let Ok(found) = usize::try_from(found) else {
                self.has_ended = true;
                break;
            };
            for (place, wc) in room.iter_mut().zip(&mut self.buffer[..found]) {
                // `cvlan` lies in the padding of C's `ibv_wc`. The guest reads it as the VLAN tag,
                // so clear it.
                *place = ibv_wc { cvlan: 0, ..std::mem::take(wc) }.into();
            }
            count += found;
            if found < room.len() {
                break;
            }
        }
        count
    }

    fn poll_extended(&mut self, functions: &Polling, fields: u32, out: &mut [Completion]) -> usize {
        let raw = self.queue.raw;
        let mut count = 0;
        let mut code = 0;
        // SAFETY: the CQ exists, and its lock makes this the only poller. An entry is read only
        // after a successful `start_poll` or `next_poll`, and before `end_poll`.
        unsafe {
            while count < out.len() && code == 0 {
                code = match count {
                    0 => (functions.start_poll)(raw, &mut 0),
                    _ => (functions.next_poll)(raw),
                };
                if code == 0 {
                    out[count] = read_current(raw, functions, fields);
                    count += 1;
                }
            }
            if count > 0 {
                (functions.end_poll)(raw);
            }
        }
        self.has_ended = !matches!(code, 0 | libc::ENOENT);
        count
    }
}

#[inline]
fn capacity_of(queue: &Owned<ibv_cq>) -> u32 {
    // SAFETY: `queue` owns the CQ. Only `Source::resize` changes `cqe`, and it takes `&mut self`.
    unsafe { (*queue.raw.as_ptr()).cqe as u32 }
}

/// Reads the current completion of an extended CQ.
///
/// # Safety
///
/// The last `start_poll` or `next_poll` on `raw` must have succeeded, with no `end_poll` since.
unsafe fn read_current(raw: Object<ibv_cq>, functions: &Polling, fields: u32) -> Completion {
    macro_rules! read {
        ($function:ident $(if $field:ident)?) => {{
            let function = functions.$function$(.filter(|_| fields & wc_fields::$field != 0))?;
            // SAFETY: the caller guarantees a current entry, and the CQ was created to report this
            // field.
            function.map_or(0, |read| unsafe { read(raw) })
        }};
    }
    let current = raw.cast::<ibv_cq_ex>().as_ptr();
    // SAFETY: the caller guarantees a current entry, for which the provider has set `wr_id`.
    let wr_id = unsafe { (*current).wr_id };
    // SAFETY: the provider has also set the current entry's `status`.
    let status = unsafe { (*current).status };
    let vendor_err = read!(read_vendor_err);
    let wc = ibv_wc { wr_id, status, vendor_err, qp_num: read!(read_qp_num), ..ibv_wc::default() };
    if status != wc_status::SUCCESS {
        return wc.into();
    }
    let wc = ibv_wc {
        opcode: read!(read_opcode),
        byte_len: read!(read_byte_len),
        imm_data: read!(read_imm_data),
        src_qp: read!(read_src_qp),
        wc_flags: read!(read_wc_flags),
        slid: read!(read_slid if SLID) as u16,
        sl: read!(read_sl if SL),
        dlid_path_bits: read!(read_dlid_path_bits if DLID_PATH_BITS),
        cvlan: read!(read_cvlan if CVLAN),
        ..wc
    };
    Completion {
        wc,
        timestamp: read!(read_completion_ts if TIMESTAMP),
        flow_tag: read!(read_flow_tag if FLOW_TAG),
        solicited: 0,
    }
}
