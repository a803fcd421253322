//! What proxies say to each other.
//!
//! A request is a run of records, each with a payload that is padded to 8 bytes. Its reply holds
//! what they fetched, padded likewise, and is sent once all have taken effect. Both are tagged with
//! the request's number among those between the two ranks.

use halyard::one_sided::Atomic;
use halyard::raw::{MemoryKind, Span};
use halyard::{Peer, Selector, Tag};

/// The most bytes in a request or a reply.
pub const FRAME_BYTES: usize = 128 << 10;

pub mod kind {
    /// Copies the payload.
    pub const PUT: u8 = 0;
    /// The same for aligned 8-byte words, each stored once and in one piece.
    pub const WORDS: u8 = 1;
    /// It has no payload.
    pub const GET: u8 = 2;
    /// The payload is the value and the one expected.
    pub const ATOMIC: u8 = 3;
    /// The payload is a value, for the cell at the offset in window 0.
    pub const SIGNAL_ADD: u8 = 4;
    pub const SIGNAL_SET: u8 = 5;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    pub kind: u8,
    pub window: u8,
    pub form: Form,
    /// Of the memory at the target.
    pub length: u32,
    pub offset: u64,
}

pub const RECORD_BYTES: usize = size_of::<Record>();

impl Record {
    #[inline]
    pub fn payload_bytes(&self) -> usize {
        match self.kind {
            kind::GET => 0,
            kind::ATOMIC => 16,
            _ => (self.length as usize).next_multiple_of(8),
        }
    }
}

/// An atomic's operation and width, and whether it fetches, as kernels write them.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Form(pub u16);

impl Form {
    pub fn width(self) -> usize {
        if self.0 & 8 != 0 { 8 } else { 4 }
    }

    pub fn fetches(self) -> bool {
        self.0 & 16 != 0
    }

    pub fn operation<W>(self, value: W, expected: W) -> Atomic<W> {
        match self.0 & 7 {
            0 => Atomic::Add(value),
            1 => Atomic::And(value),
            2 => Atomic::Or(value),
            3 => Atomic::Xor(value),
            4 => Atomic::Swap(value),
            _ => Atomic::CompareSwap { expected, new: value },
        }
    }
}

/// [`FRAME_BYTES`] of pinned memory. Copy engines use it too, so it is never behind a reference.
pub struct Frame {
    start: *mut u8,
    pub length: usize,
}

impl Frame {
    /// # Safety
    /// `start` is aligned to 8, and has room for a frame for as long as this lives.
    pub unsafe fn new(start: *mut u8) -> Self {
        Self { start, length: 0 }
    }

    #[inline]
    pub fn room(&self) -> usize {
        FRAME_BYTES - self.length
    }

    /// The aligned place of `bytes` at `offset`.
    #[inline]
    pub fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset.is_multiple_of(8) && offset + bytes <= FRAME_BYTES);
        self.start.wrapping_add(offset)
    }

    #[inline]
    pub fn read<T: Copy>(&self, offset: usize) -> T {
        // SAFETY: `at` checks the place, and callers read only types that any bytes make.
        unsafe { self.at(offset, size_of::<T>()).cast::<T>().read() }
    }

    #[inline]
    pub fn write<T>(&mut self, offset: usize, value: T) {
        // SAFETY: `at` checks the place.
        unsafe { self.at(offset, size_of::<T>()).cast::<T>().write(value) }
    }

    /// Makes room for `bytes` and their padding at the end.
    #[inline]
    pub fn extend(&mut self, bytes: usize) -> *mut u8 {
        let place = self.at(self.length, bytes);
        self.length += bytes.next_multiple_of(8);
        place
    }

    #[inline]
    pub fn push<T>(&mut self, value: T) {
        self.write(self.length, value);
        self.length += size_of::<T>();
    }

    pub fn span(&self, length: usize) -> Span {
        Span::new(self.at(0, length), length).with_kind(MemoryKind::Host)
    }
}

const REQUEST: u32 = 0;
const REPLY: u32 = 1;
/// A reply that says that a record was wrong. Those before it took effect, and no others.
const REFUSAL: u32 = 3;

pub fn request(number: u64) -> Tag {
    Tag::wide(number, REQUEST)
}

pub fn any_request() -> Selector {
    Selector::tag(request(0)).ignoring(u64::MAX)
}

pub fn reply(number: u64, refused: bool) -> Tag {
    Tag::wide(number, if refused { REFUSAL } else { REPLY })
}

pub fn reply_to(number: u64, peer: Peer) -> Selector {
    Selector::tag(reply(number, false)).ignoring(Tag::wide(0, REPLY ^ REFUSAL)).from(peer)
}

pub fn is_refusal(tag: Tag) -> bool {
    tag.high() == REFUSAL
}

/// What an operation of the engine was for: a step, and the index of a batch or a station.
#[derive(Clone, Copy)]
pub enum Step {
    RequestSent,
    ReplyReceived,
    RequestReceived,
    ReplySent,
}

impl Step {
    pub fn of(self, index: usize) -> u64 {
        (index as u64) << 2 | self as u64
    }

    pub fn split(context: u64) -> (Self, usize) {
        let steps =
            [Self::RequestSent, Self::ReplyReceived, Self::RequestReceived, Self::ReplySent];
        (steps[context as usize & 3], context as usize >> 2)
    }
}
