//! The atomics and barriers of the shared structures. The loom tests swap this module for theirs.

pub use std::sync::atomic::{AtomicU32, AtomicU64};

pub use halyard_hal::cpu::{heavy_barrier, light_barrier};
