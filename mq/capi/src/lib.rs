//! The C API. `include/halyard.h` declares each function and states what it asks of its caller.
//!
//! Each function checks its arguments, calls the Rust API, and translates the result. Pointers that
//! the header promises are valid or null come in as `Option<&T>`.

mod active;
mod endpoint;
mod job;
mod message;
mod one_sided;
mod peers;
mod receive;
mod requests;
mod send;
mod status;
mod stream;
