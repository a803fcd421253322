//! MPI's envelope as a Halyard tag: the communicator in the top 32 bits, then the sender's rank in
//! it, then the MPI tag.

use halyard::{Peer, Selector, Tag};

/// `MPI_ANY_SOURCE` and `MPI_ANY_TAG`.
const ANY: i32 = -1;

/// Whom a message is for, or which message is wanted.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Label {
    tag: i32,
    rank: i32,
    communicator: u32,
    peer: u32,
}

impl Label {
    #[inline(always)]
    pub fn peer(self) -> Peer {
        Peer::from_number(self.peer)
    }

    #[inline(always)]
    pub fn tag(self) -> Tag {
        Tag::wide(join(self.rank, self.tag), self.communicator)
    }

    /// [`Label::selector`], for a label that has no wildcard.
    #[inline(always)]
    pub fn exact_selector(self) -> Selector {
        Selector::tag(self.tag()).from(self.peer())
    }

    #[inline(always)]
    pub fn selector(self) -> Selector {
        // Open MPI's own traffic has negative tags, which the wildcard must leave alone.
        let (tag, any_tag) = if self.tag == ANY { (0, i32::MAX) } else { (self.tag, 0) };
        let (source, any_rank) = if self.rank == ANY { (None, !0) } else { (Some(self.peer()), 0) };
        Selector::tag(Self { tag, ..self }.tag()).ignoring(join(any_rank, any_tag)).from(source)
    }
}

#[inline(always)]
fn join(rank: i32, tag: i32) -> u64 {
    u64::from(rank.cast_unsigned()) << 32 | u64::from(tag.cast_unsigned())
}

/// A tag as `halyard inspect` shows it.
pub fn describe(tag: Tag, ignore: Tag) -> String {
    let name = match (split(tag)[0], split(ignore)[0]) {
        (_, 1..) => "any tag".into(),
        (own @ ..0, _) => format!("collective or internal tag {own}"),
        (tag, _) => format!("tag {tag}"),
    };
    format!("{name} on communicator {}", tag.high())
}

/// The MPI tag and the sender's rank.
#[inline(always)]
pub fn split(tag: Tag) -> [i32; 2] {
    [tag.low() as i32, (tag.low() >> 32) as i32]
}
