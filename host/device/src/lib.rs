//! The verbring device, which a VMM embeds to give its guest RDMA verbs.
//!
//! The device is the security boundary. Every guest address is checked, every object
//! pointer is only a key into a table, and nothing that the host shows in guest memory is read back.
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
