//! The verbs one to one, with the structures of the C interface.
//!
//! Dropping an object destroys it, after whatever uses it. `destroy` does so at once, and fails
//! with `EBUSY` as the C verb does. A destroyed object's control verbs fail with `EINVAL`.

mod address;
mod cm;
mod cq;
mod device;
#[allow(unsafe_code)]
mod ethernet;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod qp;
mod qp_init;
#[allow(unsafe_code)]
mod srq;

pub use crate::request::{Offsets, Refused};
pub use address::Ah;
pub use cm::{CmChannel, CmEvent, CmId};
pub(crate) use cq::CqState;
pub use cq::{Channel, Cq, CqInit};
pub use device::{AsyncEvent, Context, Device, Id};
pub use ethernet::{Flow, IndirectionTable, Wq};
pub use memory::{Mr, Mw, Pd, Rereg};
pub use qp::Qp;
pub use qp_init::{QpInit, Rss};
pub use srq::{Srq, Xrcd};
