//! Every layout that the plugin shares with firmware, libmlx5 or a kernel.
//!
//! These modules use nothing else of the plugin, so that a test can include them and hold them to
//! the headers that define those layouts.

pub mod direct;
pub mod firmware;
pub mod kernels;
