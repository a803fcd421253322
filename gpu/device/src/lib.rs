//! Communication from inside CUDA kernels.

mod layout;
pub mod route;

pub use layout::{Handle, Team, Window};
