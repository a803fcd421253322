//! The unit that backends move: a small fixed header and a payload.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use crate::{Span, cpu};

/// What the engine says about a payload. A backend carries it and never reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Header {
    /// Two words whose meaning depends on `kind`.
    pub words: [u64; 2],
    /// The kind of frame, below [`Header::KINDS`].
    pub kind: u8,
}

impl Header {
    /// Kinds from this one up are the backend's own, and never reach the engine.
    pub const KINDS: u8 = 0xf0;
}

/// Bytes that may lie in memory which a peer can write, and so are never behind a reference.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Payload<'a> {
    address: *const u8,
    length: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl Payload<'_> {
    /// The `length` bytes at `address`.
    ///
    /// # Safety
    /// They stay readable for the payload's lifetime.
    #[inline]
    pub unsafe fn new(address: *const u8, length: usize) -> Self {
        Self { address, length, borrow: PhantomData }
    }

    /// The first byte.
    #[inline]
    pub fn address(&self) -> *const u8 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// At most the first `count` bytes.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self { length: self.length.min(count), ..self }
    }

    /// What follows the first `count` bytes.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.length);
        Self { address: self.address.wrapping_add(count), length: self.length - count, ..self }
    }

    /// Copies as many bytes as fit into `span`.
    ///
    /// # Safety
    /// The span is writable host memory that does not overlap the payload.
    #[inline]
    pub unsafe fn copy_to_span(self, span: Span) {
        // SAFETY: `new`'s caller vouched for the source, and ours for the destination.
        unsafe { cpu::copy(self.address, span.address(), self.length.min(span.len())) }
    }

    /// Copies as many bytes as fit into `bytes`.
    #[inline]
    pub fn copy_to(self, bytes: &mut [u8]) {
        // SAFETY: an exclusive slice is writable and overlaps nothing.
        unsafe { self.copy_to_span(Span::of_mut(bytes)) }
    }

    /// Copies as many bytes as fit into `room`, and says how many.
    #[inline(always)]
    pub fn write_to(self, room: &mut [MaybeUninit<u8>]) -> usize {
        // SAFETY: an exclusive slice is writable and overlaps nothing.
        unsafe { self.copy_to_span(Span::new(room.as_mut_ptr().cast(), room.len())) };
        self.length.min(room.len())
    }

    /// Appends the bytes to `bytes`.
    #[inline]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.length);
        // SAFETY: the room was just reserved, and is filled before the length covers it.
        unsafe {
            cpu::copy(self.address, bytes.as_mut_ptr().add(bytes.len()), self.length);
            bytes.set_len(bytes.len() + self.length);
        }
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}
