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
    /// Those of detached peers that may still be writing, so that what they hold cannot be reused yet.
    leaving: Vec<(Peer, Box<Link>)>,
    cells: OwnCells,
    pub cells_sent: u64,
    process: u32,
}

impl Links {
    /// `mailbox` is our own.
    pub fn new(mailbox: Mailbox) -> Self {
        Self {
            by_peer: Vec::new(),
            leaving: Vec::new(),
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

    /// Stops sending to `peer`. Its link is kept for the frames that it may yet write.
    pub fn detach(&mut self, peer: Peer) -> Option<&Link> {
        let mut link = self.by_peer.get_mut(peer.index())?.take()?;
        link.cells.give_back();
        self.leaving.push((peer, link));
        self.leaving.last().map(|(_, link)| &**link)
    }

    pub fn any_is_leaving(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// The detached peers that will write no more.
    pub fn departed(&self) -> Vec<Peer> {
        self.leaving
            .iter()
            .filter(|(_, link)| link.socket.hung_up())
            .map(|(peer, _)| *peer)
            .collect()
    }

    /// Ends the link of such a peer, once its last frames are read.
    pub fn remove(&mut self, peer: Peer) -> Option<Box<Link>> {
        let at = self.leaving.iter().position(|(other, _)| *other == peer)?;
        let (_, mut link) = self.leaving.swap_remove(at);
        link.cells.give_back();
        Some(link)
    }

    #[cold]
    fn leaving(&mut self, peer: Peer) -> Option<&mut Link> {
        self.leaving.iter_mut().find(|(other, _)| *other == peer).map(|(_, link)| &mut **link)
    }

    /// Sends a payload that does not fit in a slot.
    #[inline(never)]
    pub fn send_long(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        let Some(Some(link)) = self.by_peer.get_mut(peer.index()) else { return false };
        let own_cell = || self.cells.lend(peer, payload.len());
        let in_cell = link.push_in_cell(header, payload, own_cell);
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
            Cell::OfSender(index) => match self.get(sender) {
                Some(link) => link.cells.receive(index, length),
                None => self.leaving(sender)?.cells.receive(index, length),
            },
            Cell::OfReceiver(index) => self.cells.receive(sender, index, length),
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // In a forked child, the cells are still the parent's to use.
        if process::id() == self.process {
            let leaving = self.leaving.iter_mut().map(|(_, link)| link);
            self.by_peer
                .iter_mut()
                .flatten()
                .chain(leaving)
                .for_each(|link| link.cells.give_back());
        }
    }
}
