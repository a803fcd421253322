//! What the RDMA plugins share: libibverbs loaded at run time, the choice of ports by the site's
//! settings, and registered memory with its cache.
//!
//! A plugin calls [`choose_ports`], opens a [`Nic`] on those it wants, and makes its queues there.

mod address;
mod cache;
mod choice;
mod gid;
mod gpu;
mod library;
mod memory;
mod nic;
mod port;
mod watcher;

pub use address::{PortAddress, Route};
pub use cache::{Memory, report_cache, sweep_cache, with_room_to_pin};
pub use choice::choose_ports;
pub use gpu::on_gpu;
pub use library::{Library, Owned, check, refused, unsupported};
pub use nic::Nic;
pub use port::Port;
pub use rdma_sys as sys;
