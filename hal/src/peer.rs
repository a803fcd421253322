//! The name that an endpoint has for another.

use std::fmt;

/// Another endpoint, as numbered by this one.
///
/// Numbers start at 0 and are never reused, so a stale one cannot reach a stranger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Peer(u32);

impl Peer {
    /// Bits in a peer's number.
    pub const BITS: u32 = 24;
    /// How many peers an endpoint can meet in its life.
    pub const LIMIT: u32 = (1 << Self::BITS) - 1;

    /// The peer with this number. Calls refuse one that the endpoint never gave out.
    #[inline]
    pub const fn from_number(number: u32) -> Self {
        // No peer has the number `LIMIT`, so a larger one cannot pass for another.
        Self(if number < Self::LIMIT { number } else { Self::LIMIT })
    }

    /// The peer's number.
    #[inline]
    pub const fn number(self) -> u32 {
        self.0
    }

    /// The peer's number, for indexing tables.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.0)
    }
}
