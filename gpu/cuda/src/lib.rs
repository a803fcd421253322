//! Halyard's use of the CUDA driver, which is loaded at run time.
//!
//! Any thread may call anything here, with or without a current context, and finds its context
//! unchanged. Nothing panics for want of the library or of a symbol. No `drop` waits for a running
//! kernel: what would is left to [`defer`].

mod context;
mod driver;
mod gpu;
mod memory;
pub mod plugin;
mod pointer;
mod reaper;
mod share;
mod stream;
mod watch;

pub use context::{Context, Entered};
pub use cudarc::driver::sys;
pub use driver::{Driver, check, resolve};
pub use gpu::{Gpu, Uuid};
pub use halyard_hal::{Error, Result};
pub use memory::{DeviceMemory, HostMemory, Pinned};
pub use pointer::{Allocation, Allocator, Pointer};
pub use reaper::{defer, settle};
pub use share::{Export, Import, Ticket};
pub use stream::{Event, Stream};
pub use watch::{program_has_cuda, program_may_have_cuda};
