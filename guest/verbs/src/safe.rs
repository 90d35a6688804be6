//! The safe interface: reliable connections whose operations are futures.

#[allow(unsafe_code)]
mod buffer;
mod device;
mod endpoint;
mod error;
mod operation;
#[allow(unsafe_code)]
mod queue_pair;

pub use buffer::{Buffer, Exposed, Remote};
pub use device::Device;
pub use endpoint::Endpoint;
pub use error::Error;
pub use operation::Operation;
pub use queue_pair::QueuePair;
