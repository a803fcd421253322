//! What Halyard's C APIs share: status codes, handles that go stale, and checks of arguments.
//!
//! It exports no symbol, so any library may hold it. Each such library has its own last error.

pub mod arguments;
pub mod handles;
pub mod status;
