//! Halyard's use of the CUDA driver, which is loaded at run time.
//!
//! Any thread may call anything here, with or without a current context, and finds its context
//! unchanged. Nothing panics for want of the library or of a symbol. No `drop` waits for a running
//! kernel: what would is left to [`defer`].

mod context;
mod copier;
mod driver;
mod gate;
mod gdrcopy;
mod gpu;
mod imports;
mod memory;
mod mover;
pub mod plugin;
mod pointer;
mod pool;
mod reaper;
mod share;
mod shelf;
mod stream;
mod track;
mod watch;

pub use context::{Context, Entered};
pub use cudarc::driver::sys;
pub use driver::{Driver, check, resolve};
pub use gate::Gates;
pub use gdrcopy::probe_gdrcopy;
pub use gpu::{Gpu, Uuid};
pub use halyard_hal::{Error, Result};
pub use imports::Opened;
pub use memory::{DeviceMemory, HostMemory, Pinned};
pub use mover::{Mark, Mover};
pub use pointer::{Allocation, Allocator, Pointer, inspect, inspect_if, stays_put};
pub use pool::{Buffers, Pool};
pub use reaper::{defer, settle, spawn};
pub use share::{Export, Import, Ticket};
pub use shelf::{Share, descriptor_of};
pub use stream::Stream;
pub use watch::{may_be_on_gpu, program_has_cuda, program_may_have_cuda};
