//! Our links by peer, and the cells of ours that they share.

use std::process;

use halyard_hal::{Header, Payload, Peer};

use crate::cells::OwnCells;
use crate::inbound::Senders;
use crate::link::Link;
use crate::mailbox::Mailbox;
use crate::ring::Cell;

pub struct Links {
    by_peer: Vec<Option<Box<Link>>>,
    cells: OwnCells,
    pub cells_sent: u64,
    process: u32,
}

impl Links {
    /// `mailbox` is our own.
    pub fn new(mailbox: Mailbox) -> Self {
        Self {
            by_peer: Vec::new(),
            cells: OwnCells::new(mailbox),
            cells_sent: 0,
            process: process::id(),
        }
    }

    #[inline(always)]
    pub fn get(&mut self, peer: Peer) -> Option<&mut Link> {
        self.by_peer.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn insert(&mut self, peer: Peer, link: Link) {
        self.by_peer.resize_with(self.by_peer.len().max(peer.index() + 1), || None);
        self.by_peer[peer.index()] = Some(Box::new(link));
    }

    pub fn remove(&mut self, peer: Peer) -> Option<Box<Link>> {
        let mut link = self.by_peer.get_mut(peer.index())?.take()?;
        link.cells.give_back();
        Some(link)
    }

    /// Sends a payload that does not fit in a slot.
    #[inline(never)]
    pub fn send_long(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        let Some(Some(link)) = self.by_peer.get_mut(peer.index()) else { return false };
        let own_cell = || self.cells.lend(peer, payload.len());
        let in_cell = link.push_in_cell(header, payload, own_cell).is_some();
        self.cells_sent += u64::from(in_cell);
        let sent = in_cell || link.push_in_ring(header, payload);
        link.wake();
        link.measure_distance_if_due();
        sent
    }
}

impl Senders for Links {
    #[inline(always)]
    fn heard(&mut self, sender: Peer) {
        self.get(sender).into_iter().for_each(|link| link.expect_to_answer());
    }

    #[inline(always)]
    fn heard_at_length(&mut self, sender: Peer) {
        self.get(sender).into_iter().for_each(|link| link.answers = true);
    }

    #[inline(always)]
    fn room_made(&mut self, sender: Peer) {
        self.get(sender).into_iter().for_each(|link| link.wake());
    }

    #[inline(always)]
    fn take_cell(&mut self, sender: Peer, cell: Cell, length: usize) -> Option<*mut u8> {
        match cell {
            Cell::Senders(index) => self.get(sender)?.cells.receive(index, length),
            Cell::Receivers(index) => self.cells.receive(sender, index, length),
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // In a forked child, the cells are still the parent's to use.
        if process::id() == self.process {
            self.by_peer.iter_mut().flatten().for_each(|link| link.cells.give_back());
        }
    }
}
