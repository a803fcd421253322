//! Finds the oldest receive for a message, or the oldest message for a receive.
//!
//! Both queues start as lists, so traffic that matches in order never hashes. A search that runs
//! long files the queue in a hash table. The expected cost is then one lookup for each mask in
//! use, whatever the depth.

mod habit;
mod posted;
mod table;
#[cfg(test)]
mod tests;
mod unexpected;

use halyard_hal::{Peer, Selector, Tag};
pub use posted::{Entry, Posted};
pub use unexpected::Unexpected;

/// Entries that a search may pass before it starts to file them.
const SHORT_SEARCH: usize = 8;
/// Searches among more masks than this are linear, and counted.
const MANY_MASKS: usize = 32;

/// A message's tag and source as one number, so that "any source" is only more ignored bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key(u64, u64);

impl Key {
    #[inline]
    pub fn new(source: Peer, tag: Tag) -> Self {
        let bits = tag.bits() | u128::from(source.number()) << Tag::BITS;
        Self(bits as u64, (bits >> 64) as u64)
    }

    #[inline]
    pub fn source(self) -> Peer {
        Peer::from_number((self.1 >> (Tag::BITS - 64)) as u32)
    }

    #[inline]
    pub fn tag(self) -> Tag {
        Tag::from_bits(u128::from(self.0) | u128::from(self.1) << 64)
    }

    #[inline]
    fn without(self, ignore: Self) -> Self {
        Self(self.0 & !ignore.0, self.1 & !ignore.1)
    }
}

/// The keys that a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pattern {
    /// With the ignored bits clear.
    key: Key,
    ignore: Key,
}

impl Pattern {
    const ANYONE: Peer = Peer::from_number(Peer::LIMIT);

    #[inline]
    pub fn new(selector: Selector) -> Self {
        let ignored_source = selector.source.map_or(Self::ANYONE, |_| Peer::from_number(0));
        let ignore = Key::new(ignored_source, selector.ignore);
        let key = Key::new(selector.source.unwrap_or(Self::ANYONE), selector.tag);
        Self { key: key.without(ignore), ignore }
    }

    #[inline]
    pub fn accepts(&self, key: Key) -> bool {
        key.without(self.ignore) == self.key
    }

    /// What a table files it under. Patterns that differ only in their masks must not share a chain,
    /// or a deep queue of one would stand in the way of every search for the other.
    #[inline(always)]
    fn digest(&self) -> Key {
        let (Key(low, high), Key(ignored_low, ignored_high)) = (self.key, self.ignore);
        Key(
            low ^ ignored_low.wrapping_mul(table::GOLDEN),
            high ^ ignored_high.wrapping_mul(table::GOLDEN),
        )
    }

    /// The one sender accepted, or the number [`Peer::LIMIT`] for any.
    pub fn source(&self) -> Peer {
        Peer::from_number(self.key.source().number() | self.ignore.source().number())
    }

    pub fn accepts_source(&self, source: Peer) -> bool {
        [source, Self::ANYONE].contains(&self.source())
    }

    pub fn tag(&self) -> Tag {
        self.key.tag()
    }

    pub fn selector(&self) -> Selector {
        let source = Some(self.source()).filter(|&source| source != Self::ANYONE);
        Selector::tag(self.tag()).ignoring(self.ignore.tag()).from(source)
    }
}
