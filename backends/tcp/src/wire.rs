//! What travels on a connection: frames, each a [`Head`] and then its payload.

use halyard_hal::Header;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest payload of one of the engine's frames.
pub const MAX_PAYLOAD: usize = 64 << 10;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    words: [U64; 2],
    length: U32,
    pub kind: u8,
    /// Not 0 if the sender's kernel may hold later frames until this one is acknowledged.
    pub holding: u8,
    reserved: [u8; 2],
}

impl Head {
    pub const BYTES: usize = size_of::<Self>();

    /// Asks for registered bytes. The words are a ticket and a key, and the payload is a [`Range`].
    pub const GET: u8 = Header::KINDS;
    /// Part of the answer, on any rail. The words are the ticket and the offset of the payload.
    pub const PIECE: u8 = Header::KINDS + 1;
    /// Ends an answer that no key covers. The words are the ticket and the bytes left unsent.
    pub const REFUSAL: u8 = Header::KINDS + 2;

    #[inline]
    pub fn new(kind: u8, words: [u64; 2], length: usize) -> Self {
        let (words, length) = (words.map(U64::new), U32::new(length as u32));
        Self { words, length, kind, holding: 0, reserved: [0; 2] }
    }

    #[inline]
    pub fn header(&self) -> Header {
        Header { words: self.words.map(U64::get), kind: self.kind }
    }

    #[inline]
    pub fn length(&self) -> usize {
        self.length.get() as usize
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Range {
    pub address: U64,
    pub length: U64,
}
