//! One-sided communication: put, get and atomics that finish while their target makes no calls.
//!
//! An endpoint's [`Domain`] opens memory to peers as [`Region`]s. A region's [`Key`] travels to a
//! peer by any means, and the peer attaches it as a [`Remote`]. A [`Context`] carries operations
//! on a [`Location`], each by the fastest [`Path`] that reaches it.
//!
//! ```
//! use halyard::Endpoint;
//! use halyard::one_sided::{Atomic, Key, Options};
//!
//! let (origin, target) = (Endpoint::builder().open()?, Endpoint::builder().open()?);
//! let region = target.domain().allocate(4096, Options::default())?;
//! let packed = region.key().pack();
//!
//! let mut context = origin.domain().context();
//! let remote = context.attach(origin.add_peer(&target.address())?, &Key::unpack(&packed)?)?;
//! context.put_signal(remote.at(8), b"hello", remote.at(0), Atomic::Add(1))?;
//! context.quiet()?;
//! assert_eq!(region.atomic(0, Atomic::<u64>::Load)?, 1);
//! # Ok::<(), halyard::Error>(())
//! ```

mod action;
mod atomic;
mod board;
mod context;
mod cross_memory;
mod domain;
mod fetch;
mod flights;
mod gpu;
mod key;
mod link;
mod neighbour;
mod nic;
mod notify;
mod pause;
mod probe;
mod region;
mod remote;
mod route;
mod segment;
mod server;
mod sharing;
mod stream;
mod table;
mod tally;
#[cfg(test)]
mod tests;
mod wire;

pub use atomic::{Atomic, Word};
pub use context::Context;
pub use domain::{Domain, Options};
pub use halyard_hal::Rights;
pub use key::{AtomicDomain, Key};
pub use notify::{Completion, Counter, Notify};
#[doc(hidden)]
pub use pause::Pause;
pub use region::Region;
pub use remote::{Location, Remote};
pub use tally::{Path, Traffic};

#[doc(hidden)]
pub use crate::service::AnnouncedWait;
