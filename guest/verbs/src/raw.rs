//! The verbs one to one, with the structures of the C interface.
//!
//! Dropping an object destroys it, after whatever uses it. `destroy` does so at once, and fails
//! with `EBUSY` as the C verb does. The verbs of a destroyed object fail with `EINVAL`.

mod cq;
mod device;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod qp;

pub use crate::request::Refused;
pub use cq::Cq;
pub use device::{Context, Device};
pub use memory::{Mr, Pd};
pub use qp::{Qp, QpInit};
