//! The safe interface: reliable connections whose operations are futures.

mod atomics;
#[allow(unsafe_code)]
mod buffer;
mod cm_events;
mod connection;
mod device;
mod endpoint;
mod error;
#[allow(unsafe_code)]
mod exposed;
mod operation;
#[allow(unsafe_code)]
mod queue_pair;
mod waiting;

pub use buffer::Buffer;
pub use connection::{Connection, Listener, Request};
pub use device::Device;
pub use endpoint::Endpoint;
pub use error::Error;
pub use exposed::{Exposed, Remote};
pub use operation::{Message, Operation};
pub use queue_pair::QueuePair;
