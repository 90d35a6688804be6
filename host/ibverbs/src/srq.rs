//! Shared receive queues and XRC domains.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use verbring_abi::Errno;
use verbring_abi::verbs::{
    ibv_recv_wr, ibv_srq, ibv_srq_attr, ibv_srq_init_attr, ibv_srq_init_attr_ex, ibv_xrcd,
    ibv_xrcd_init_attr, srq_attr_mask, srq_init_mask, srq_type, xrcd_init_mask,
};
use verbring_host::hca::{Batch, Events, Refused, Srq, SrqSpec, Xrcd};

use crate::context::{Context, Owned, own, provided};
use crate::cq::{CompletionQueue, Member};
use crate::events::{Listed, Subject};
use crate::library::{Grown, done, filled};
use crate::memory::Domain;
use crate::operations::Post;
use crate::posting::post_receives;
use crate::wr_ids::SrqWrIdTable;

pub struct XrcDomain(pub Owned<ibv_xrcd>);

impl XrcDomain {
    pub fn open(context: &Arc<Context>, file: Option<File>, oflags: i32) -> Result<Self, Errno> {
        let (open, close) = provided(context.extended.open_xrcd.zip(context.extended.close_xrcd))?;
        let comp_mask = xrcd_init_mask::FD | xrcd_init_mask::OFLAGS;
        let fd = file.as_ref().map_or(-1, File::as_raw_fd);
        let mut init = ibv_xrcd_init_attr { comp_mask, fd, oflags };
        // SAFETY: the context is open, and `close_xrcd` is the destructor for what `open_xrcd`
        // returns.
        unsafe { context.create(close, || open(context.device.raw, &mut init)) }.map(Self)
    }
}

impl Xrcd for XrcDomain {}

impl Subject for Events {
    fn report(&self, event_type: u32) {
        self.raise(event_type);
    }
}

pub struct SharedQueue {
    _listed: Listed,
    pub queue: Owned<ibv_srq>,
    pub wr_ids: Arc<SrqWrIdTable>,
    post: Post<ibv_srq, ibv_recv_wr>,
    /// As granted at its creation.
    attr: ibv_srq_attr,
    number: u32,
    xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
    _pd: Arc<Domain>,
}

impl SharedQueue {
    pub fn new(spec: &SrqSpec) -> Result<Self, Errno> {
        let pd: Arc<Domain> = own(spec.pd.clone())?;
        let xrc = spec.xrc.clone().map(|(xrcd, cq)| Ok((own(xrcd)?, own(cq)?))).transpose()?;
        let context = &pd.0.context;
        let post = provided(context.basic.post_srq_recv)?;
        let attr = ibv_srq_attr { srq_limit: 0, ..spec.attr };
        let (queue, attr, number) = match &xrc {
            Some(xrc) => create_for_xrc(&pd, xrc, attr)?,
            None => {
                let mut init = ibv_srq_init_attr { attr, ..Default::default() };
                // SAFETY: `pd` keeps the PD alive.
                let create = || unsafe { (context.verbs.ibv_create_srq)(pd.0.raw, &mut init) };
                // SAFETY: `ibv_destroy_srq` is the destructor for an SRQ.
                let queue = unsafe { context.create(context.verbs.ibv_destroy_srq, create) }?;
                (queue, init.attr, 0)
            }
        };
        let wr_ids = SrqWrIdTable::new(attr.max_wr);
        if let Some((_, cq)) = &xrc {
            cq.admit(Member::Shared(wr_ids.clone(), 0));
        }
        let _listed = Listed::new(context, queue.raw, Arc::new(spec.events.clone()));
        Ok(Self { _listed, queue, wr_ids, post, attr, number, xrc, _pd: pd })
    }
}

/// Returns the queue, what it was granted, and its number.
fn create_for_xrc(
    pd: &Domain,
    (xrcd, cq): &(Arc<XrcDomain>, Arc<CompletionQueue>),
    attr: ibv_srq_attr,
) -> Result<(Owned<ibv_srq>, ibv_srq_attr, u32), Errno> {
    use srq_init_mask::{CQ, PD, TYPE, XRCD};
    let context = &pd.0.context;
    let create = provided(context.extended.create_srq_ex)?;
    let get_number = provided(context.extended.get_srq_num)?;
    let mut init = Grown::from(ibv_srq_init_attr_ex {
        attr,
        comp_mask: TYPE | PD | XRCD | CQ,
        srq_type: srq_type::XRC,
        pd: pd.0.raw.address(),
        xrcd: xrcd.0.raw.address(),
        cq: cq.raw.address(),
        ..Default::default()
    });
    // SAFETY: the PD, the XRC domain and the CQ are borrowed, so they exist. `ibv_destroy_srq` is
    // the destructor for the result.
    unsafe {
        let destroy = context.verbs.ibv_destroy_srq;
        let queue = context.create(destroy, || create(context.device.raw, &mut init))?;
        let number = filled(|number| get_number(queue.raw, number))?;
        Ok((queue, init.known.attr, number))
    }
}

impl Srq for SharedQueue {
    fn number(&self) -> u32 {
        self.number
    }

    fn query(&self) -> Result<ibv_srq_attr, Errno> {
        let query = self.queue.context.verbs.ibv_query_srq;
        // SAFETY: `self.queue` owns the SRQ.
        let srq_limit = filled(|attr| unsafe { query(self.queue.raw, attr) })?.srq_limit;
        Ok(ibv_srq_attr { srq_limit, ..self.attr })
    }

    fn set_limit(&self, srq_limit: u32) -> Result<(), Errno> {
        if srq_limit > self.attr.max_wr {
            return Err(Errno::EINVAL);
        }
        let modify = self.queue.context.verbs.ibv_modify_srq;
        let mut attr = ibv_srq_attr { srq_limit, ..self.attr };
        // SAFETY: `self.queue` owns the SRQ.
        done(|| unsafe { modify(self.queue.raw, &mut attr, srq_attr_mask::LIMIT) })
    }

    fn post_recv(&self, batch: &Batch) -> Result<(), Refused> {
        if self.queue.context.listener.is_gone() {
            return Err(Refused { index: 0, errno: Errno::EIO });
        }
        let enter = |id| self.wr_ids.enter(id);
        let withdraw = |its| _ = self.wr_ids.retire(its);
        // SAFETY: `self.queue` owns the SRQ.
        unsafe { post_receives((self.post, self.queue.raw), batch, enter, withdraw) }
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        if let Some((_, cq)) = &self.xrc {
            cq.dismiss(self.wr_ids.tag);
            cq.purge(None);
        }
    }
}
