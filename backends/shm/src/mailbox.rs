//! The shared memory in which one endpoint receives.
//!
//! A mailbox is a few rings of one shape. Ring 0 is the *inbox*, which any sender may lock and
//! write. The others are each lent to one busy sender at a time. So memory and the cost of an
//! idle poll do not depend on the number of peers. Beside the rings lie a few *cells*, each for one
//! payload. All zeros is an empty mailbox.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;

use halyard_hal::{Header, Peer};

use crate::sync::{AtomicU32, AtomicU64, heavy_barrier, light_barrier};

/// The ring that every sender shares.
pub const INBOX: usize = 0;
/// Payload bytes that fit in a slot beside the header.
pub const INLINE: usize = 40;
/// Cells in a mailbox. Each holds the longest payload.
pub const CELLS: usize = 12;
/// An inbox frame: the sender's next frames are in the ring that the first word names.
pub const OPEN_RING: u8 = Header::KINDS;
/// An inbox frame: the sender has left that ring, and goes on in the inbox.
pub const CLOSE_RING: u8 = Header::KINDS + 1;
/// In a word that names a sender: there is none.
pub const NOBODY: u32 = 0;

/// How a word names `sender`.
pub fn mark(sender: Peer) -> u32 {
    sender.number() + 1
}

/// Keeps a value clear of other lines, and of the neighbour that processors fetch with a line.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// One frame: one cache line.
#[repr(C, align(64))]
pub struct Slot {
    pub control: AtomicU64,
    pub words: [AtomicU64; 2],
    /// The payload or, for a longer one, its place in the ring's bytes or in a cell.
    pub body: UnsafeCell<[u64; INLINE / 8]>,
}

/// The words of a ring that are not frames.
#[derive(Default)]
#[repr(C)]
pub struct RingState {
    /// How far the receiver has read, as of its last report.
    pub consumed: Apart<AtomicU64>,
    pub writer: Apart<Writer>,
}

/// Who may write a ring.
#[derive(Default)]
#[repr(C)]
pub struct Writer {
    /// The [`mark`] of that sender. For the inbox, this is the lock.
    pub owner: AtomicU32,
    /// For the inbox: a busy sender found no ring free.
    pub ring_wanted: AtomicU32,
    /// For the inbox: where the next holder of the lock writes.
    pub produced: AtomicU64,
}

/// The flag by which a receiver that is about to sleep asks for a wake-up.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Bell(AtomicU32);

impl Bell {
    /// Asks for a wake-up; the receiver must then look for frames once more. `false` means that
    /// the barrier was refused, and a sender may miss the request.
    pub fn arm(&self) -> bool {
        self.0.store(1, Relaxed);
        // Without it, we could miss a frame whose sender missed this flag.
        heavy_barrier()
    }

    pub fn disarm(&self) {
        self.0.store(0, Relaxed);
    }

    /// After publishing: whether this sender is the one to wake the receiver.
    #[inline]
    pub fn answer(&self) -> bool {
        light_barrier();
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}

/// The words of a mailbox that belong to no ring.
#[derive(Default)]
#[repr(C)]
pub struct Front {
    bell: Bell,
    returned_cells: Apart<AtomicU32>,
}

/// The sizes of a mailbox. `slots` and `bytes` are powers of two.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Rings, the inbox included.
    pub rings: u32,
    /// Frames in each.
    pub slots: u32,
    /// Bytes in each for payloads that do not fit in a slot.
    pub bytes: u32,
}

impl Shape {
    /// Small enough that sender and receiver work on different parts of a ring at once.
    pub fn max_payload(self) -> usize {
        self.bytes as usize / 8
    }

    /// The payload bytes of all rings, and then of the cells.
    pub fn all_bytes(self) -> usize {
        self.rings as usize * self.bytes as usize + CELLS * self.max_payload()
    }
}

/// A view of a mailbox, which must not outlive its memory.
#[derive(Clone, Copy)]
pub struct Mailbox {
    shape: Shape,
    front: *const Front,
    states: *const RingState,
    slots: *const Slot,
    bytes: *mut u8,
}

// SAFETY: the memory is made for sharing, and is only reached through atomics and raw pointers.
unsafe impl Send for Mailbox {}

impl Mailbox {
    /// # Safety
    /// The pointers lead to as many of each item as `shape` says, for as long as this view or
    /// anything made from it is used. `bytes` is aligned to a cache line.
    pub unsafe fn new(
        shape: Shape,
        front: *const Front,
        states: *const RingState,
        slots: *const Slot,
        bytes: *mut u8,
    ) -> Self {
        Self { shape, front, states, slots, bytes }
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    #[inline]
    pub fn bell(&self) -> &Bell {
        // SAFETY: `new`'s caller vouched for it.
        unsafe { &(*self.front).bell }
    }

    /// The cells that their holders have given back empty, a bit for each.
    #[inline]
    pub fn returned_cells(&self) -> &AtomicU32 {
        // SAFETY: `new`'s caller vouched for it.
        unsafe { &(*self.front).returned_cells.0 }
    }

    /// A cell's bytes, if there is such a cell and it holds `length`.
    #[inline]
    pub fn cell(&self, index: u8, length: usize) -> Option<*mut u8> {
        let (index, size) = (usize::from(index), self.shape.max_payload());
        (index < CELLS && length <= size)
            .then(|| self.bytes.wrapping_add(self.shape.all_bytes() - (CELLS - index) * size))
    }

    pub fn ring(&self, index: usize) -> Ring {
        let Shape { rings, slots, bytes } = self.shape;
        assert!(index < rings as usize);
        Ring {
            shape: self.shape,
            state: self.states.wrapping_add(index),
            slots: self.slots.wrapping_add(index * slots as usize),
            bytes: self.bytes.wrapping_add(index * bytes as usize),
        }
    }

    /// The rings that can be lent, with their indices.
    pub fn lendable(&self) -> impl Iterator<Item = (usize, Ring)> + use<> {
        let this = *self;
        (INBOX + 1..self.shape.rings as usize).map(move |index| (index, this.ring(index)))
    }
}

/// A view of one ring of a mailbox. Positions count up for ever, and wrap at 32 bits.
#[derive(Clone, Copy)]
pub struct Ring {
    pub shape: Shape,
    state: *const RingState,
    slots: *const Slot,
    bytes: *mut u8,
}

// SAFETY: as for `Mailbox`.
unsafe impl Send for Ring {}

impl Ring {
    #[inline]
    pub fn consumed(&self) -> &AtomicU64 {
        // SAFETY: `Mailbox::ring` checked the index.
        unsafe { &(*self.state).consumed.0 }
    }

    #[inline]
    pub fn writer(&self) -> &Writer {
        // SAFETY: `Mailbox::ring` checked the index.
        unsafe { &(*self.state).writer.0 }
    }

    #[inline]
    pub fn slot(&self, position: u32) -> &Slot {
        // SAFETY: the mask keeps the index within the ring.
        unsafe { &*self.slots.add((position & (self.shape.slots - 1)) as usize) }
    }

    /// The byte at `position`, and how many lie from there to the ring's end.
    #[inline]
    pub fn bytes(&self, position: u32) -> (*mut u8, u32) {
        let offset = position & (self.shape.bytes - 1);
        (self.bytes.wrapping_add(offset as usize), self.shape.bytes - offset)
    }
}
