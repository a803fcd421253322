//! The hardware-abstraction layer.
//!
//! It is cut below matching: a backend implements [`Endpoint`] and only moves ordered frames,
//! while the one engine above it implements [`MatchedQueue`].

mod buffer;
#[doc(hidden)]
pub mod cpu;
mod descriptor;
mod endpoint;
mod error;
mod exchange;
mod frame;
pub mod gpu;
pub mod lock;
mod matched;
mod pages;
mod peer;
pub mod plugin;
mod signals;
mod tag;
mod transfer;

pub use buffer::{Buffer, MemoryKind, Packer, Span};
pub use descriptor::Descriptor;
pub use endpoint::{Card, Contact, Endpoint, Flow, Reach, Rest, Sink};
pub use error::{Error, ErrorKind, Result};
pub use exchange::Exchange;
pub use frame::{Header, Payload};
pub use matched::{Claim, Completion, Envelope, MatchedQueue, Outcome, RequestId, SendMode};
#[doc(hidden)]
pub use pages::Pages;
pub use peer::Peer;
#[doc(hidden)]
pub use signals::without_signals;
pub use tag::{Selector, Tag};
pub use transfer::{Operation, Registration, Rights, Transfer};
