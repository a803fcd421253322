//! The `shm` backend: frames between processes on one machine, through shared memory.
//!
//! Each endpoint owns a mailbox, which its peers map and write. A small frame is one cache line.

mod cells;
mod inbound;
mod link;
mod links;
mod mailbox;
mod outbound;
mod ring;
mod segment;
mod stores;
mod sync;

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use halyard_config::Settings;
use halyard_hal::{
    Card, Contact, Endpoint, Error, ErrorKind, Header, Payload, Peer, Reach, Rest, Result, Sink,
    Span,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use inbound::Inbound;
use link::Link;
use links::Links;
use mailbox::{INLINE, Mailbox, Shape};
use segment::Segment;

/// Polls between two rounds of housekeeping.
const TIDY_EVERY: u32 = 4096;

/// See [`Reach::get_limit`].
const GET_LIMIT: usize = 32 << 10;

/// One endpoint's mailbox, and its links to those of its peers.
pub struct Shm {
    links: Links,
    inbound: Inbound,
    polls: u32,
    /// The peer whose ring an idle poll prepares for the next payload.
    last_written: Option<Peer>,
    /// The keys of `links`, for visiting them in turn.
    attached: Vec<Peer>,
    /// Links whose peer may miss our request for a wake-up.
    unreliable_wakers: usize,
    sockets: Epoll,
    eager_limit: usize,
    cross_memory_attach: bool,
    card: Card,
    mailbox: Mailbox,
    /// After `links`, `inbound` and `mailbox`, which point into it.
    segment: Segment,
}

impl Shm {
    /// Makes an empty mailbox of the shape that `settings` give.
    pub fn new(settings: &Settings) -> Result<Self> {
        let (segment, card) = Segment::create(Shape {
            rings: settings.shm_rings as u32 + 1,
            slots: settings.shm_ring_slots as u32,
            bytes: settings.shm_ring_bytes as u32,
        })?;
        // SAFETY: the segment is kept for as long as the views.
        let mailbox = unsafe { segment.mailbox() };
        Ok(Self {
            links: Links::new(mailbox),
            inbound: Inbound::new(mailbox),
            polls: 0,
            last_written: None,
            attached: Vec::new(),
            unreliable_wakers: 0,
            sockets: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
                .map_err(|cause| Error::system("create an epoll set", cause))?,
            eager_limit: settings.shm_eager_limit,
            cross_memory_attach: settings.shm_cma,
            card,
            mailbox,
            segment,
        })
    }

    /// Notes that `peer` uses another backend. A sender's first frame may come before it is
    /// attached, so only this keeps a corrupt slot from passing for a frame of that peer.
    pub fn exclude(&mut self, peer: Peer) {
        self.inbound.exclude(peer);
    }

    /// Looks at one link for what it holds idly, and at leaving peers for any that have left.
    #[cold]
    fn tidy(&mut self, sink: &mut impl Sink) {
        let turn = ((self.polls / TIDY_EVERY) as usize).checked_rem(self.attached.len());
        if let Some(link) = turn.and_then(|turn| self.links.get(self.attached[turn])) {
            link.tidy();
        }
        self.reclaim_from_departed(sink);
    }

    fn reclaim_from_departed(&mut self, sink: &mut impl Sink) {
        for peer in self.links.departed() {
            self.inbound.drain(peer, sink, &mut self.links);
            self.inbound.reclaim(peer);
            self.links.remove(peer).inspect(|link| _ = self.sockets.delete(&link.socket.0));
        }
    }
}

impl Endpoint for Shm {
    fn card(&self) -> Card {
        self.card.clone()
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        let link = Link::new(contact)?;
        // Edge-triggered, since a socket that has hung up stays readable.
        let event =
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, peer.number().into());
        self.sockets
            .add(&link.socket.0, event)
            .map_err(|cause| Error::system("watch a peer", cause))?;
        let mut reach = Reach::new(link.max_payload(), self.eager_limit);
        reach.min_piece = reach.max_payload.min(stores::min_piece());
        reach.get_limit = if self.cross_memory_attach { GET_LIMIT } else { 0 };
        self.unreliable_wakers += usize::from(!link.takes_barriers());
        self.attached.push(peer);
        self.links.insert(peer, link);
        Ok(reach)
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        self.inbound.drain(peer, sink, &mut self.links);
        if let Some(link) = self.links.detach(peer) {
            self.unreliable_wakers -= usize::from(!link.takes_barriers());
            self.attached.retain(|&other| other != peer);
            self.reclaim_from_departed(sink);
        }
    }

    #[inline(always)]
    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        self.links.get(peer).is_some_and(|link| link.send_with(header, capacity, fill))
    }

    #[inline(always)]
    fn send(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        if payload.len() > INLINE {
            let sent = self.links.send_long(peer, header, payload);
            self.last_written = sent.then_some(peer);
            return sent;
        }
        let Some(link) = self.links.get(peer) else { return false };
        link.send_with(
            header,
            payload.len(),
            #[inline(always)]
            move |room| payload.write_to(room),
        )
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(TIDY_EVERY) {
            self.tidy(sink);
        }
        let any = self.inbound.poll(sink, &mut self.links);
        if !any
            && let Some(peer) = self.last_written
            && !self.links.get(peer).is_some_and(Link::take_lines_ahead)
        {
            self.last_written = None;
        }
        any
    }

    unsafe fn get(&mut self, peer: Peer, local: Span, address: u64) -> Result<()> {
        let link =
            self.links.get(peer).ok_or_else(|| Error::new(ErrorKind::PeerLost, "it is gone"))?;
        // SAFETY: the caller's promise.
        unsafe { link.read(local, address) }.map_err(|cause| {
            let reason = match cause.raw_os_error() {
                _ if link.process.is_none() => "the peer is in another PID namespace".into(),
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                    format!("{cause}; allow ptrace between the ranks, or set HALYARD_SHM_CMA=no")
                }
                _ => return Error::system("read a peer's memory", cause),
            };
            Error::new(
                ErrorKind::Unsupported,
                format_args!("cross-memory attach is refused: {reason}"),
            )
        })
    }

    fn arm(&mut self) -> Rest {
        if self.links.any_is_leaving() {
            // One of them may have died with the inbox locked: tidy in the poll that follows.
            self.polls |= TIDY_EVERY - 1;
        }
        let reliable = self.mailbox.bell().arm() && self.unreliable_wakers == 0;
        if reliable { Rest::UntilWoken } else { Rest::Timed }
    }

    fn disarm(&mut self) {
        self.mailbox.bell().disarm();
        let mut events = [EpollEvent::empty(); 16];
        let ready = self.sockets.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..ready] {
            if let Some(link) = self.links.get(Peer::from_number(event.data() as u32)) {
                link.socket.clear();
            }
        }
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.0.as_fd())
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        report("shared_bytes", self.segment.len() as u64);
        report("cells_sent", self.links.cells_sent);
    }
}
