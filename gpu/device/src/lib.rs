//! The host's side of communication from inside CUDA kernels.
//!
//! Each rank opens a [`Communicator`], allocates [`Window`]s, and passes them and its [`Handle`] to
//! kernels, which include `<halyard/device.cuh>` from [`INCLUDE_DIRECTORY`].
//!
//! ```
//! use halyard_device::{Communicator, Placement, Route};
//!
//! // With `.gpu(0)` in place of `.cpu()`, kernels make the calls instead of threads.
//! let communicator = Communicator::builder().cpu().join()?;
//! let window = communicator.allocate(4096, Placement::Gpu)?;
//! assert_eq!(communicator.route(communicator.rank()), Some(Route::Direct));
//! // Launch with `communicator.handle()` and `window`, and wait for the kernel. Then:
//! communicator.check()?;
//! communicator.free(window)?;
//! communicator.close()?;
//! # Ok::<(), halyard::Error>(())
//! ```

mod builder;
mod c;
mod communicator;
mod fault;
mod gpu;
mod layout;
mod memory;
mod proxy;
mod ranks;
mod route;
mod team;
mod windows;

pub use builder::Builder;
#[doc(hidden)]
pub use c::open_from_c;
pub use communicator::Communicator;
pub use fault::{Fault, Status, Subject};
pub use layout::{Handle, Window};
pub use route::Route;
pub use team::Team;
pub use windows::Placement;

/// Where this crate's sources keep the headers, for a build script or NVRTC.
pub const INCLUDE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include");

fn invalid(message: impl std::fmt::Display) -> halyard::Error {
    halyard::Error::new(halyard::ErrorKind::Invalid, message)
}
