//! Descriptions of a caller's memory. Making one is safe; the call that uses it is `unsafe`.

use std::fmt;
use std::mem::MaybeUninit;

use crate::{Error, Payload};

/// Where a span's bytes live.
// A whole word: a span is copied by words, and a load wider than the store before it stalls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The caller does not know.
    Unstated,
    /// Memory that the CPU can load and store.
    Host,
    /// Memory on a GPU, which only CUDA or a NIC can copy.
    Cuda,
}

/// A run of contiguous bytes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    address: *mut u8,
    length: usize,
    kind: MemoryKind,
}

// SAFETY: a span is only a description; each use of the address is `unsafe` by itself.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// `length` bytes at `address`, of an unstated kind.
    #[inline]
    pub const fn new(address: *const u8, length: usize) -> Self {
        Self { address: address.cast_mut(), length, kind: MemoryKind::Unstated }
    }

    /// The bytes of a slice, for reading.
    #[inline]
    pub const fn of(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr(), bytes.len()).with_kind(MemoryKind::Host)
    }

    /// The bytes of a slice, for writing.
    #[inline]
    pub const fn of_mut(bytes: &mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr(), bytes.len()).with_kind(MemoryKind::Host)
    }

    /// States where the bytes live.
    #[inline]
    pub const fn with_kind(self, kind: MemoryKind) -> Self {
        Self { kind, ..self }
    }

    /// The first byte.
    #[inline]
    pub const fn address(&self) -> *mut u8 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Where the bytes live.
    #[inline]
    pub const fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// At most `length` bytes from `offset`; never more than the span holds.
    #[inline]
    pub fn part(&self, offset: usize, length: usize) -> Self {
        let offset = offset.min(self.length);
        let length = length.min(self.length - offset);
        Self { address: self.address.wrapping_add(offset), length, kind: self.kind }
    }
}

/// Turns scattered data, such as an MPI datatype, into a stream of bytes and back.
///
/// The engine calls it under its lock, from the first byte to the last, each byte once.
/// It must not call Halyard.
pub trait Packer: Send {
    /// The length of the whole stream.
    fn length(&self) -> usize;

    /// Writes the stream's next bytes to the start of `into`, and says how many.
    ///
    /// It may stop short to end on an element: `into` holds 64 bytes or more, or all that is
    /// left. Writing none fails the operation.
    fn pack(&mut self, into: &mut [MaybeUninit<u8>]) -> usize;

    /// Takes the stream's next bytes, which may end inside an element.
    fn unpack(&mut self, from: Payload<'_>);

    /// The spans that make up the stream, if it is no more than those. The engine copies them by
    /// itself if one is on a GPU.
    fn spans(&self) -> &[Span] {
        &[]
    }

    /// Why unpacking went wrong, if it did. A receive asks at its end.
    fn failure(&mut self) -> Option<Error> {
        None
    }
}

/// What a send reads or a receive fills.
pub enum Buffer {
    /// Contiguous bytes.
    Span(Span),
    /// Bytes that a [`Packer`] gathers or scatters.
    Packed(Box<dyn Packer>),
}

impl Buffer {
    /// The spans, one after another, as one buffer.
    ///
    /// # Safety
    /// Each span is valid for as long as the buffer is used.
    pub unsafe fn vector(spans: &[Span]) -> Self {
        match spans {
            [] => Self::Span(Span::of(&[])),
            [span] => Self::Span(*span),
            _ => Self::Packed(Box::new(Vector { spans: spans.into(), next: 0, offset: 0 })),
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Span(span) => span.len(),
            Self::Packed(packer) => packer.length(),
        }
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl From<Span> for Buffer {
    #[inline]
    fn from(span: Span) -> Self {
        Self::Span(span)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Span(span) => span.fmt(f),
            Self::Packed(packer) => write!(f, "Packed({} bytes)", packer.length()),
        }
    }
}

/// An iovec, and how far into it the stream has come.
struct Vector {
    spans: Box<[Span]>,
    next: usize,
    offset: usize,
}

impl Vector {
    /// Hands `copy` each piece of the next `length` bytes with its offset among them.
    fn advance(&mut self, length: usize, mut copy: impl FnMut(Span, usize)) -> usize {
        let mut done = 0;
        while let Some(span) = self.spans.get(self.next).filter(|_| done < length) {
            let piece = span.part(self.offset, length - done);
            copy(piece, done);
            done += piece.len();
            self.offset += piece.len();
            if self.offset == span.len() {
                (self.next, self.offset) = (self.next + 1, 0);
            }
        }
        done
    }
}

impl Packer for Vector {
    fn spans(&self) -> &[Span] {
        &self.spans
    }

    fn length(&self) -> usize {
        self.spans.iter().fold(0, |sum, span| sum.saturating_add(span.len()))
    }

    fn pack(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        let base = into.as_mut_ptr().cast::<u8>();
        self.advance(into.len(), |piece, at| {
            // SAFETY: `Buffer::vector`'s caller vouched for the piece, and it fits in `into`.
            unsafe { crate::cpu::copy(piece.address(), base.add(at), piece.len()) }
        })
    }

    fn unpack(&mut self, from: Payload<'_>) {
        // SAFETY: `Buffer::vector`'s caller vouched for the piece.
        self.advance(from.len(), |piece, at| unsafe { from.skip(at).copy_to_span(piece) });
    }
}
