//! A context's connections: one to each peer, opened at first use and never opened again.

use std::io;
use std::sync::{Arc, Once};
use std::time::Instant;

use halyard_config::{info, warn_once};
use halyard_hal::{Descriptor, Error, Peer, Result, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::Router;
use super::gpu::KnownShares;
use super::native::Native;
use crate::one_sided::Key;
use crate::one_sided::board::{Board, SEATS};
use crate::one_sided::cross_memory::Process;
use crate::one_sided::link::{Link, Operation};
use crate::one_sided::neighbour::Neighbour;
use crate::one_sided::segment::View;
use crate::one_sided::wire::{HELLO, MAP, Mapping, Welcome};
use crate::service::OURSELVES;

#[derive(Debug, Default)]
pub(super) enum Slot {
    #[default]
    Unused,
    Open(Box<Connection>),
    Lost(Error),
}

#[derive(Debug)]
pub(super) struct Connection {
    pub link: Link,
    pub shortcut: Shortcut,
    pub native: Native,
    pub shares: KnownShares,
}

#[derive(Debug)]
pub(super) enum Shortcut {
    None,
    /// The peer is this endpoint.
    Own,
    Neighbour(Neighbour),
}

impl Router {
    /// Puts a question to the service thread of `peer`, and waits for the answer.
    pub(super) fn ask<Answer>(
        &mut self,
        peer: Peer,
        kind: u8,
        id: u64,
    ) -> Result<(Answer, Option<Descriptor>)>
    where
        Answer: FromBytes + IntoBytes,
    {
        // A descriptor can travel only on a quiet link.
        self.settle(|link| link.peer() != peer);
        let mut answer = Answer::new_zeroed();
        let question = Operation::question(kind, id, Span::of_mut(answer.as_mut_bytes()));
        // SAFETY: `outcome` ends the loan.
        unsafe { self.enqueue(peer, question) }?;
        self.outcome()?;
        Ok((answer, self.connect(peer)?.link.take_passed()))
    }

    /// Maps the region of `peer` with the key `id`, if that is possible.
    pub fn view(&mut self, peer: Peer, id: u64) -> Result<Option<Arc<View>>> {
        if !self.domain.0.table.mapping || self.connect(peer)?.link.is_only_path() {
            return Ok(None);
        }
        let (mapping, file) = self.ask::<Mapping>(peer, MAP, id)?;
        let key = Key::unpack(&mapping.key)?;
        let view = arrived(file).and_then(|it| View::map(&it, key, mapping.skip.get() as usize));
        let explain = |cause| {
            warn_once!("cannot map a region of {peer}, so it is reached more slowly: {cause}");
        };
        Ok(view.map(Arc::new).map_err(explain).ok())
    }

    /// Fails if `peer` is lost, or if this is the first contact and it has not answered by `deadline`.
    pub fn check(&mut self, peer: Peer, deadline: Option<Instant>) -> Result<()> {
        if self.connect_by(peer, deadline)?.link.is_hung_up() {
            // What the NIC finished before the peer left did happen.
            while self.has_flights() && self.advance_natively() {}
            self.lose(peer, &io::ErrorKind::UnexpectedEof.into());
        }
        self.connect(peer).map(drop)
    }

    #[inline]
    pub(super) fn connect(&mut self, peer: Peer) -> Result<&mut Connection> {
        self.connect_by(peer, None)
    }

    #[inline]
    fn connect_by(&mut self, peer: Peer, deadline: Option<Instant>) -> Result<&mut Connection> {
        if let None | Some(Slot::Unused) = self.slots.get(peer.index()) {
            self.open(peer, deadline)?;
        }
        match &mut self.slots[peer.index()] {
            Slot::Open(connection) => Ok(connection),
            Slot::Lost(error) => Err(error.clone()),
            Slot::Unused => unreachable!("the slot was just opened"),
        }
    }

    #[cold]
    fn open(&mut self, peer: Peer, deadline: Option<Instant>) -> Result<()> {
        self.sweep();
        let channel = self.domain.0.service.open_channel(peer, deadline)?;
        let link = Link::new(peer, channel.socket, channel.local, self.domain.0.table.gpu.clone());
        self.slots.resize_with(self.slots.len().max(peer.index() + 1), Slot::default);
        let connection = Connection {
            link,
            shortcut: Shortcut::None,
            native: Native::default(),
            shares: KnownShares::new(),
        };
        self.slots[peer.index()] = Slot::Open(connection.into());
        if channel.local && peer == OURSELVES && self.domain.0.table.mapping {
            self.connect(peer)?.shortcut = Shortcut::Own;
        } else if channel.local {
            let (welcome, file) = self.ask(peer, HELLO, 0)?;
            self.connect(peer)?.shortcut = self.shortcut(welcome, file, channel.process);
        }
        Ok(())
    }

    fn shortcut(&self, welcome: Welcome, file: Option<Descriptor>, id: Option<u32>) -> Shortcut {
        let seat = welcome.seat.get() as usize;
        let board = match arrived(file).and_then(|file| Board::map(&file)) {
            // The peer has said why.
            _ if seat >= SEATS => return Shortcut::None,
            Ok(board) => board,
            Err(cause) => {
                warn_once!("cannot map a local peer's keys, so it is reached more slowly: {cause}");
                return Shortcut::None;
            }
        };
        let slower = "puts and gets on registered memory go through the target's service thread";
        if !self.domain.0.cross_memory {
            static EXPLAINED: Once = Once::new();
            EXPLAINED.call_once(|| info!("HALYARD_SHM_CMA is off, so {slower}"));
        } else if id.is_none() {
            warn_once!("a local peer is in another PID namespace, so {slower}");
        }
        let id = id.filter(|_| self.domain.0.cross_memory);
        let process = id.map(|id| Process { id, canary: welcome.canary.get() });
        Shortcut::Neighbour(Neighbour::new(board, seat, process))
    }

    /// Closes connections to dead peers, often enough that a long-lived context does not fill up
    /// with them and rarely enough to cost each new connection a constant.
    fn sweep(&mut self) {
        if self.until_sweep == 0 {
            for peer in (0..self.slots.len() as u32).map(Peer::from_number) {
                let open = self.link(peer).is_some() && self.check(peer, None).is_ok();
                self.until_sweep += usize::from(open);
            }
        }
        self.until_sweep = self.until_sweep.saturating_sub(1);
    }

    pub(super) fn link(&self, peer: Peer) -> Option<&Link> {
        match self.slots.get(peer.index())? {
            Slot::Open(connection) => Some(&connection.link),
            _ => None,
        }
    }

    pub(super) fn busy_links(&self) -> impl Iterator<Item = &Link> {
        self.busy.iter().filter_map(|&peer| self.link(peer))
    }

    #[cold]
    pub(super) fn lose(&mut self, peer: Peer, cause: &io::Error) {
        self.end(peer, self.domain.0.service.loss(peer, cause));
    }

    pub(super) fn end(&mut self, peer: Peer, error: Error) {
        self.port.iter_mut().for_each(|port| port.get_mut().detach(peer));
        let lost = Slot::Lost(error.clone());
        if let Slot::Open(connection) = std::mem::replace(&mut self.slots[peer.index()], lost) {
            connection.link.fail(&error, &mut self.reports);
        }
        self.busy.retain(|&other| other != peer);
    }
}

fn arrived(file: Option<Descriptor>) -> io::Result<Descriptor> {
    file.ok_or_else(|| io::Error::other("no descriptor arrived; check the limit on open files"))
}
