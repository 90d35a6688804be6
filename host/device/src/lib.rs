//! The verbring device, which a VMM embeds to give its guest RDMA verbs.
//!
//! The device is the security boundary. It checks every guest address, and treats an object pointer
//! from the guest only as a key into its own table. It writes verbs structures into guest memory
//! for the guest to read, but never reads them back.
#![deny(unsafe_code)]

mod cm;
mod device;
mod direct;
mod events;
pub mod hca;
mod limits;
mod log;
#[allow(unsafe_code)]
mod memory;
mod objects;
mod pool;
mod ports;
#[allow(unsafe_code)]
mod shared_ram;
pub mod stats;
mod workers;

pub use cm::CmChannel;
pub use device::{Config, Device, MAX_WORKERS, Vmm};
pub use direct::{Mapper, Mapping};
pub use limits::{Limit, Limits};
pub use memory::{AddressSpace, Pin, Pinner};
pub use shared_ram::{Overlay, shared_ram};
pub use verbring_abi::ports::PortMap;
pub use workers::check_io_uring;
