//! What kernels are handed, and the memory that they share with the host.
//!
//! This mirrors `include/halyard/device/layout.h`, which asserts the same sizes and offsets.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;

use crate::Team;

pub const VERSION: u32 = 1;
/// A slot has 6 bits for a window, 16 for a rank and 36 for an offset.
pub const WINDOWS: usize = 1 << 6;
pub const MAX_RANKS: usize = 1 << 16;
pub const MAX_WINDOW_BYTES: usize = 1 << 36;
/// Two values of `Scope`.
pub const GPU_SCOPE: u32 = 2;
pub const SYSTEM_SCOPE: u32 = 3;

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

impl Window {
    /// This rank's part. Peers write it at any time, so it must not be put behind a reference.
    pub fn local(&self) -> *mut u8 {
        self.local as *mut u8
    }

    /// The size of each rank's part, in bytes.
    pub fn size(&self) -> usize {
        self.size as usize
    }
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

#[repr(C)]
pub struct Cell {
    pub direct: u64,
    pub queued: u64,
    shadow: u64,
    padding: u64,
}

/// A word for each rank follows, which is nonzero once that rank is lost.
#[repr(C)]
pub struct State {
    pub timeout_ns: u64,
    pub aborted: u32,
    pub faulted: u32,
}

/// How far the proxy has come in a ring, as counts of slots.
#[repr(C, align(128))]
pub struct Progress {
    pub consumed: AtomicU64,
    pub released: AtomicU64,
    pub completed: AtomicU64,
    pub failure: AtomicU64,
}

#[repr(C)]
pub struct Queue {
    pub reserved: u64,
    padding: [u64; 10],
    pub seen_failure: u64,
    more_padding: [u64; 4],
    pub fetches: Fetches,
}

pub type Fetches = [[u64; 2]; 120];

/// Where things are in window 0, which holds all that kernels read and write of a communicator.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub signals: usize,
    pub counters: usize,
    pub contexts: usize,
    pub ranks: usize,
}

impl Plan {
    /// Signals, counters, and in each context a cell for each rank's arrivals at barriers.
    pub fn cells(&self) -> usize {
        self.signals + self.counters + self.contexts * self.ranks
    }

    pub fn queue(&self, context: usize) -> usize {
        (self.cells() * size_of::<Cell>()).next_multiple_of(128) + context * size_of::<Queue>()
    }

    pub fn state(&self) -> usize {
        self.queue(self.contexts)
    }

    pub fn lost(&self, rank: usize) -> usize {
        self.state() + size_of::<State>() + rank * 4
    }

    /// A window's table of peers. Kernels cache these, so no two share a line.
    pub fn peers(&self, window: usize) -> usize {
        self.lost(self.ranks).next_multiple_of(128)
            + window * (self.ranks * 16).next_multiple_of(128)
    }

    pub fn bytes(&self) -> usize {
        self.peers(WINDOWS)
    }
}

const _: () = {
    assert!(size_of::<Cell>() == 32 && size_of::<State>() == 16 && size_of::<Progress>() == 128);
    assert!(size_of::<Queue>() == 2048 && size_of::<crate::Fault>() == 48);
    assert!(offset_of!(Queue, seen_failure) == 88 && offset_of!(Queue, fetches) == 128);
    assert!(size_of::<Team>() == 16 && size_of::<Window>() == 32 && size_of::<Handle>() == 120);
    assert!(offset_of!(Handle, queued_route) == 56 && offset_of!(Handle, route_state) == 104);
};
