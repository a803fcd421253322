//! The PSM2 interface, as `psm2.h`, `psm2_mq.h` and `psm2_am.h` declare it, over Halyard's engine.
//!
//! Those headers state what each function asks of its caller. Beyond them, a null argument is an
//! error. An endpoint and its matched queue are one object, and so have the same handle.

mod abi;
mod active;
mod completion;
mod connect;
mod endpoint;
mod error;
mod library;
mod lock;
mod messages;
mod options;
mod query;
mod remote;
mod request;
mod ticker;
