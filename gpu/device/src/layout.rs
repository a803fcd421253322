//! What kernels are handed, and the memory that they share with the host.
//!
//! This mirrors `include/halyard/device/layout.h`, which asserts the same sizes and offsets.

use std::mem::offset_of;

/// The world ranks `first`, `first + stride`, ..., of which there are `size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Team {
    pub(crate) first: i32,
    pub(crate) stride: i32,
    pub(crate) size: i32,
    pub(crate) index: i32,
}

/// Memory of one size on every rank. Pass it to kernels by value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Window {
    pub(crate) local: u64,
    pub(crate) size: u64,
    pub(crate) peers: u64,
    pub(crate) index: u32,
    pub(crate) atomic_route: u32,
}

/// A communicator, as kernels see it. Pass it to them by value.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Handle {
    pub(crate) version: u32,
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    pub(crate) contexts: u32,
    pub(crate) signals: u32,
    pub(crate) counters: u32,
    pub(crate) node: Team,
    pub(crate) rail: Team,
    pub(crate) queued_route: u32,
    pub(crate) scope: u32,
    pub(crate) peers: u64,
    pub(crate) cells: u64,
    pub(crate) queues: u64,
    pub(crate) state: u64,
    pub(crate) fault: u64,
    pub(crate) route_state: u64,
    pub(crate) route_word: u64,
}

const _: () = {
    assert!(size_of::<Team>() == 16 && size_of::<Window>() == 32 && size_of::<Handle>() == 120);
    assert!(offset_of!(Handle, queued_route) == 56 && offset_of!(Handle, route_state) == 104);
};
