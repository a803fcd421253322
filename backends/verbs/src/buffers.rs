//! Registered buffers of one size, each of which holds a frame.

use std::ptr::NonNull;

use halyard_hal::{MemoryKind, Pages, Result, Rights, Span, cpu};
use halyard_rdma::sys::ibv_sge;
use halyard_rdma::{Memory, Nic};

/// The longest payload of a frame.
pub const MAX_PAYLOAD: usize = 8 << 10;
/// The bytes of a buffer: a payload, after a header.
pub const BUFFER_BYTES: usize = MAX_PAYLOAD + cpu::LINE;

/// A pool grows by this many buffers at a time, and this often at most.
const GROWTH: usize = 32;
const MOST_BLOCKS: usize = 64;

/// [`BUFFER_BYTES`] of a [`Block`].
#[derive(Clone, Copy)]
pub struct Buffer {
    start: NonNull<u8>,
    key: u32,
}

// SAFETY: it is only an address; each use of it is `unsafe` by itself.
unsafe impl Send for Buffer {}

impl Buffer {
    #[inline]
    pub fn start(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Its first `length` bytes, as a device names them.
    #[inline]
    pub fn entry(self, length: usize) -> ibv_sge {
        ibv_sge { addr: self.start() as u64, length: length as u32, lkey: self.key }
    }
}

/// Buffers under one registration.
pub struct Block {
    memory: Memory,
    pages: Pages,
}

impl Block {
    pub fn new(nic: &Nic, buffers: usize) -> Result<Self> {
        let pages = Pages::new(buffers * BUFFER_BYTES)?;
        let span = Span::new(pages.as_ptr(), pages.len()).with_kind(MemoryKind::Host);
        // SAFETY: the registration is dropped before the pages.
        Ok(Self { memory: unsafe { nic.register(span, Rights::empty()) }?, pages })
    }

    #[inline]
    pub fn buffer(&self, index: usize) -> Buffer {
        assert!(index < self.pages.len() / BUFFER_BYTES);
        // SAFETY: it lies within the mapping, which is not at null.
        let start =
            unsafe { NonNull::new_unchecked(self.pages.as_mut_ptr().add(index * BUFFER_BYTES)) };
        Buffer { start, key: self.memory.local_key() }
    }
}

/// Buffers for what is on its way out. It grows to keep a quarter free. Once it cannot, that quarter
/// goes only to peers that hold none, so that those which read nothing cannot use it up.
#[derive(Default)]
pub struct Pool {
    free: Vec<Buffer>,
    blocks: Vec<Block>,
    is_full_grown: bool,
}

impl Pool {
    #[inline]
    pub fn take(&mut self, nic: &Nic, holds_some: bool) -> Option<Buffer> {
        if self.free.len() <= self.blocks.len() * (GROWTH / 4) {
            if !self.is_full_grown {
                self.is_full_grown = self.grow(nic).is_err() || self.blocks.len() == MOST_BLOCKS;
            } else if holds_some {
                return None;
            }
        }
        self.free.pop()
    }

    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[cold]
    pub fn grow(&mut self, nic: &Nic) -> Result<()> {
        let block = Block::new(nic, GROWTH)?;
        self.free.extend((0..GROWTH).map(|index| block.buffer(index)));
        self.blocks.push(block);
        Ok(())
    }
}
