//! The host's end of a context's ring, whose other end is `include/halyard/device/proxy.cuh`.
//!
//! A slot is valid when its lap mark is that of the cursor's lap, and a kernel overwrites it only
//! after `consumed` has passed it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Status;
use crate::layout::Progress;

pub mod command {
    pub const STORE_1: u8 = 0;
    pub const STORE_8: u8 = 3;
    pub const PUT: u8 = 4;
    pub const GET: u8 = 5;
    pub const ATOMIC: u8 = 6;
    pub const SIGNAL_ADD: u8 = 8;
    pub const SIGNAL_SET: u8 = 9;
    pub const COUNT: u8 = 10;
    pub const FENCE: u8 = 11;
}

#[derive(Clone, Copy)]
pub struct Slot {
    header: u64,
    pub value: u64,
}

impl Slot {
    pub fn more(&self) -> bool {
        self.header & 2 != 0
    }

    pub fn command(&self) -> u8 {
        (self.header >> 2) as u8 & 15
    }

    pub fn window(&self) -> u8 {
        (self.header >> 6) as u8 & 63
    }

    /// In the second slot of an atomic, its form.
    pub fn rank(&self) -> usize {
        (self.header >> 12) as u16 as usize
    }

    pub fn offset(&self) -> usize {
        (self.header >> 28) as usize
    }
}

pub struct Ring {
    start: *const Progress,
    slots: u64,
    /// How many slots have been taken.
    pub cursor: u64,
    /// Below this, a slot that is not written never will be.
    pub abandoned_below: u64,
}

impl Ring {
    pub fn bytes(slots: usize) -> usize {
        size_of::<Progress>() + slots * 16
    }

    /// # Safety
    /// `start` is aligned, and has [`Ring::bytes`] of zeroes that outlive the ring.
    pub unsafe fn new(start: *mut u8, slots: usize) -> Self {
        Self { start: start.cast(), slots: slots as u64, cursor: 0, abandoned_below: 0 }
    }

    pub fn progress(&self) -> &Progress {
        // SAFETY: `new`'s promise.
        unsafe { &*self.start }
    }

    #[inline]
    fn words(&self, position: u64) -> &[AtomicU64; 2] {
        let index = (position & (self.slots - 1)) as usize;
        // SAFETY: `new`'s promise, and the index is in range.
        unsafe { &*self.start.add(1).cast::<[AtomicU64; 2]>().add(index) }
    }

    #[inline]
    fn lap(&self, position: u64) -> u64 {
        (position & self.slots == 0).into()
    }

    /// The slot that is `ahead` of the cursor, once it has been written.
    #[inline]
    pub fn peek(&self, ahead: u64) -> Option<Slot> {
        let position = self.cursor + ahead;
        let [header, value] = self.words(position);
        let header = header.load(Acquire);
        (header & 1 == self.lap(position)).then(|| Slot { header, value: value.load(Relaxed) })
    }

    /// Lets kernels reuse the slots that have been taken.
    pub fn free_taken(&self) {
        self.progress().consumed.store(self.cursor, Release);
    }

    /// Passes over slots that were reserved and never written, and all after them.
    pub fn skip_abandoned(&mut self) {
        let end = self.abandoned_below;
        // Each gets the mark that its writer would have left, or the next lap would find it valid.
        for position in self.cursor.max(end.saturating_sub(self.slots))..end {
            self.words(position)[0].store(self.lap(position), Relaxed);
        }
        self.cursor = end;
    }

    /// Has quiets report a failure. A loss gives way to anything else, since kernels that wait for
    /// other ranks ignore it.
    #[cold]
    pub fn fail(&self, status: Status, rank: Option<usize>) {
        let failure = &self.progress().failure;
        if status != Status::PeerLost || failure.load(Relaxed) == 0 {
            failure.store(rank.map_or(!0, |rank| rank as u64) << 32 | status as u64, Release);
        }
    }
}
