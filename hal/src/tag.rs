//! What a message is matched by: 96 tag bits and its source.

use std::fmt;

use crate::Peer;

/// A 96-bit label on a message, or a mask over such labels.
///
/// Every tag lies in one of 256 *spaces*, by default the first. They let a face keep kinds of
/// traffic apart while its users keep all 96 bits.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Tag {
    low: u64,
    /// Bits 64 to 95, then the space.
    high: u64,
}

impl Tag {
    /// Bits in [`Tag::bits`]: the tag and its space.
    pub const BITS: u32 = 104;
    /// All 96 bits set. As an ignore mask, it matches any tag of the same space.
    pub const ALL: Self = Self::wide(u64::MAX, u32::MAX);

    /// A tag whose upper 32 bits are zero.
    #[inline]
    pub const fn new(low: u64) -> Self {
        Self::wide(low, 0)
    }

    /// A tag of all 96 bits.
    #[inline]
    pub const fn wide(low: u64, high: u32) -> Self {
        Self { low, high: high as u64 }
    }

    /// The same 96 bits in another space. In a mask, `space` gives the space bits to ignore.
    #[inline]
    pub const fn in_space(self, space: u8) -> Self {
        Self { low: self.low, high: self.high() as u64 | (space as u64) << 32 }
    }

    /// Bits 0 to 63.
    #[inline]
    pub const fn low(self) -> u64 {
        self.low
    }

    /// Bits 64 to 95.
    #[inline]
    pub const fn high(self) -> u32 {
        self.high as u32
    }

    /// The space that the tag lies in.
    #[inline]
    pub const fn space(self) -> u8 {
        (self.high >> 32) as u8
    }

    /// The tag and its space as one number.
    #[inline]
    pub const fn bits(self) -> u128 {
        self.low as u128 | (self.high as u128) << 64
    }

    /// The inverse of [`Tag::bits`]. Higher bits are dropped.
    #[inline]
    pub const fn from_bits(bits: u128) -> Self {
        Self { low: bits as u64, high: (bits >> 64) as u64 & ((1 << (Self::BITS - 64)) - 1) }
    }
}

impl From<u64> for Tag {
    #[inline]
    fn from(low: u64) -> Self {
        Self::new(low)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.bits())
    }
}

/// Which messages a receive or probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selector {
    /// The sender, or `None` for any.
    pub source: Option<Peer>,
    /// The tag wanted.
    pub tag: Tag,
    /// Bits of the tag that may differ.
    pub ignore: Tag,
}

impl Selector {
    /// Any message from anyone.
    pub const ANY: Self = Self { source: None, tag: Tag::new(0), ignore: Tag::ALL };

    /// Messages with exactly this tag, from anyone.
    #[inline]
    pub fn tag(tag: impl Into<Tag>) -> Self {
        Self { source: None, tag: tag.into(), ignore: Tag::new(0) }
    }

    /// Only messages from `source`; `None` means anyone.
    #[inline]
    pub fn from(self, source: impl Into<Option<Peer>>) -> Self {
        Self { source: source.into(), ..self }
    }

    /// Lets the bits set in `mask` differ.
    #[inline]
    pub fn ignoring(self, mask: impl Into<Tag>) -> Self {
        Self { ignore: mask.into(), ..self }
    }
}
