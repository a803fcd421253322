//! Fast tagged messages between processes, with MPI's ordering, that end in an error and not in a
//! hang when a peer dies.
//!
//! ```
//! use halyard::{Deadline, Endpoint, Selector};
//!
//! let (left, right) = (Endpoint::builder().open()?, Endpoint::builder().open()?);
//! let peer = left.add_peer(&right.address())?;
//! left.send(peer, 7, b"hello")?;
//!
//! let mut buffer = [0; 16];
//! let message = right.receive(Selector::tag(7), &mut buffer, Deadline::NEVER)?;
//! assert_eq!(&buffer[..message.length], b"hello");
//! # Ok::<(), halyard::Error>(())
//! ```

mod address;
mod endpoint;
mod engine;
mod file;
mod growth;
mod list;
mod matcher;
pub mod one_sided;
mod queue;
mod service;
mod slab;
mod statistics;
mod wait;

pub use address::Address;
pub use endpoint::{Builder, Completed, Endpoint, Request, SharedEndpoint};
pub use engine::ActiveMessage;
pub use halyard_config::Settings;
pub use halyard_hal::{Claim, Envelope, Error, ErrorKind, Outcome, Peer, Result, Selector, Tag};
#[doc(hidden)]
pub use service::INQUIRY;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use service::fuzz::check_handshake;
pub use statistics::Statistics;
pub use wait::Deadline;

/// The engine itself, for faces and for callers who manage their own buffers and requests.
pub mod raw {
    pub use halyard_hal::{
        Buffer, Completion, MatchedQueue, MemoryKind, Packer, Payload, RequestId, SendMode, Span,
    };

    pub use crate::endpoint::StreamQueue;
    pub use crate::engine::{Engine, Started};
    #[doc(hidden)]
    pub use crate::wait::{Pace, Pacer, Shared};
}
