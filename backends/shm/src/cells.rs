//! Buffers that change hands with the frames in them, so that an answer leaves in the cache lines
//! that brought the question.
//!
//! A ring's lines cross between two cores twice for each payload: the sender takes them back, and
//! then the receiver reads them. A cell's lines cross once. Each mailbox has a few cells, which its
//! owner sends to peers that send it long frames. Such a peer fills them in turn, or gives them back.
//!
//! A cell has one holder, who alone can pass it on. So one that a peer has when it dies, or has not
//! read when it closes, stays unused, and the rings carry its share. A cell counts as ours from just
//! before its frame is delivered, which is safe because nothing is sent during a delivery.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use halyard_hal::Peer;

use crate::mailbox::{CELLS, Mailbox};
use crate::ring::Cell;

/// Some of one mailbox's cells, a bit for each.
#[derive(Clone, Copy, Default)]
struct Set(u32);

impl Set {
    /// The lowest, so that a short exchange keeps to the same few.
    #[inline]
    fn take(&mut self) -> Option<u8> {
        let index = self.0.trailing_zeros() as u8;
        self.0 &= self.0.checked_sub(1)?;
        Some(index)
    }

    #[inline]
    fn insert(&mut self, index: u8) {
        self.0 |= 1 << index;
    }

    #[inline]
    fn contains(self, index: u8) -> bool {
        self.0 & 1 << index != 0
    }
}

/// The cells of our own mailbox.
pub struct OwnCells {
    mailbox: Mailbox,
    at_home: Set,
    /// To whom each was last sent.
    holders: [Peer; CELLS],
}

impl OwnCells {
    const ALL: u32 = (1 << CELLS) - 1;

    pub fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, at_home: Set(Self::ALL), holders: [Peer::from_number(0); CELLS] }
    }

    /// A cell to fill with `length` bytes, which is the peer's from now on.
    #[inline]
    pub fn lend(&mut self, peer: Peer, length: usize) -> Option<(Cell, *mut u8)> {
        let returned = self.mailbox.returned_cells();
        if returned.load(Relaxed) != 0 {
            // Acquire: their holders have finished reading what we are about to overwrite.
            self.at_home.0 |= returned.swap(0, Acquire) & Self::ALL;
        }
        let mut rest = self.at_home;
        let index = rest.take()?;
        let bytes = self.mailbox.cell(index, length)?;
        (self.at_home, self.holders[usize::from(index)]) = (rest, peer);
        Some((Cell::OfSender(index), bytes))
    }

    /// Takes back a cell that `peer` has filled, unless it was not the peer's to fill.
    #[inline]
    pub fn receive(&mut self, peer: Peer, index: u8, length: usize) -> Option<*mut u8> {
        let bytes = self.mailbox.cell(index, length)?;
        (self.holders[usize::from(index)] == peer && !self.at_home.contains(index)).then(|| {
            self.at_home.insert(index);
            bytes
        })
    }
}

/// The cells of one peer's mailbox that we hold.
pub struct BorrowedCells {
    mailbox: Mailbox,
    held: Set,
    /// Whether we have filled one since the last look.
    reused: bool,
}

impl BorrowedCells {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, held: Set::default(), reused: false }
    }

    /// Keeps a cell that its owner has filled.
    #[inline]
    pub fn receive(&mut self, index: u8, length: usize) -> Option<*mut u8> {
        self.mailbox.cell(index, length).inspect(|_| self.held.insert(index))
    }

    /// A cell to fill with `length` bytes, which is its owner's again from now on.
    #[inline]
    pub fn reuse(&mut self, length: usize) -> Option<(Cell, *mut u8)> {
        let mut rest = self.held;
        let index = rest.take()?;
        let bytes = self.mailbox.cell(index, length)?;
        (self.held, self.reused) = (rest, true);
        Some((Cell::OfReceiver(index), bytes))
    }

    /// Gives them back if we have filled none since the last call.
    pub fn give_back_if_idle(&mut self) {
        if !std::mem::take(&mut self.reused) {
            self.give_back();
        }
    }

    pub fn give_back(&mut self) {
        if self.held.0 != 0 {
            // Release: our reads of them come before the owner's next writes.
            self.mailbox.returned_cells().fetch_or(std::mem::take(&mut self.held).0, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mailbox::Shape;
    use crate::segment::Segment;

    #[test]
    fn only_its_holder_can_send_a_cell_home_and_only_once() {
        let (segment, _) = Segment::create(Shape { rings: 1, slots: 2, bytes: 8 << 10 }).unwrap();
        // SAFETY: the segment outlives the view.
        let mut cells = OwnCells::new(unsafe { segment.mailbox() });
        let [holder, other] = [1, 2].map(Peer::from_number);
        assert!(cells.lend(holder, 1025).is_none());
        let Some((Cell::OfSender(index), bytes)) = cells.lend(holder, 1024) else { panic!() };
        let wrong = [(other, index, 64), (holder, index, 1025), (holder, 1, 64), (holder, 255, 64)];
        for (peer, index, length) in wrong {
            assert_eq!(cells.receive(peer, index, length), None);
        }
        assert_eq!(cells.receive(holder, index, 64), Some(bytes));
        assert_eq!(cells.receive(holder, index, 64), None);
    }
}
