//! The `tcp` backend: frames over connections that the service thread has made and authenticated.
//!
//! It has no listener and no thread. With no peer attached, a poll is one comparison.

mod backoff;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod link;
mod reader;
mod socket;
mod transfers;
mod wire;
mod writer;

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use halyard_config::Settings;
use halyard_hal::{
    Card, Contact, Endpoint, Error, ErrorKind, Header, Operation, Payload, Peer, Reach,
    Registration, Rest, Result, Rights, Sink, Span, Transfer,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use zerocopy::IntoBytes;

use backoff::Backoff;
#[cfg(any(test, fuzzing))]
pub use fuzz::check_frames;
use link::{Common, End, Link};
use socket::Socket;
use wire::{Head, MAX_PAYLOAD};

/// Up to this length, copying a payload behind its head is cheaper than gathering the two.
const LONGEST_COPIED: usize = 1 << 10;

/// One endpoint's TCP connections.
pub struct Tcp {
    links: Vec<Option<Box<Link>>>,
    /// Every connection, as a peer and a rail.
    rails: Vec<(Peer, usize)>,
    /// The links that the next poll must visit.
    listed: Vec<Peer>,
    /// The connections whose room for writing would end a sleep.
    awaited: Vec<(Peer, usize)>,
    sockets: Epoll,
    common: Common,
    backoff: Backoff,
    polls: u32,
    /// Somebody waits for an acknowledgement, which wakes nobody.
    flushing: bool,
    next_key: u64,
    eager_limit: usize,
}

fn event((peer, rail): (Peer, usize), events: EpollFlags) -> EpollEvent {
    EpollEvent::new(events, (rail as u64) << 32 | u64::from(peer.number()))
}

fn link(links: &mut [Option<Box<Link>>], peer: Peer) -> Option<&mut Link> {
    links.get_mut(peer.index())?.as_deref_mut()
}

#[inline]
fn list(listed: &mut Vec<Peer>, peer: Peer, link: &mut Link) {
    if !link.listed && link.needs_visit() {
        link.listed = true;
        listed.push(peer);
    }
}

impl Tcp {
    /// Makes an endpoint with no connections.
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            links: Vec::new(),
            rails: Vec::new(),
            listed: Vec::new(),
            awaited: Vec::new(),
            sockets: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
                .map_err(|cause| Error::system("create an epoll set", cause))?,
            common: Common::default(),
            backoff: Backoff::default(),
            polls: 0,
            flushing: false,
            next_key: 1,
            eager_limit: settings.tcp_eager_limit,
        })
    }

    /// Sends the bytes that `fill` writes and then `rest`, as one frame.
    #[inline]
    fn emit(
        &mut self,
        peer: Peer,
        header: Header,
        fill: impl FnOnce(&mut [u8]) -> usize,
        rest: Payload<'_>,
    ) -> bool {
        let Some(link) = link(&mut self.links, peer) else { return false };
        let has_room = link.has_room();
        if has_room {
            let buffer = &mut self.common.buffer;
            let filled = fill(&mut buffer[Head::BYTES..]);
            let mut head = Head::new(header.kind, header.words, filled + rest.len());
            link.rails[0].writer.mark(&mut head, self.polls);
            buffer[..Head::BYTES].copy_from_slice(head.as_bytes());
            link.send(&head, [buffer[..Head::BYTES + filled].into(), rest]);
            self.backoff.reset();
        }
        list(&mut self.listed, peer, link);
        has_room
    }

    #[inline(never)]
    fn poll_sockets(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = self.visit_listed(sink);
        if let [only] = self.rails[..] {
            any |= self.pull(only, sink);
        } else {
            let mut events = [EpollEvent::empty(); 16];
            let ready = self.sockets.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for token in events[..ready].iter().map(EpollEvent::data) {
                any |= self.pull((Peer::from_number(token as u32), (token >> 32) as usize), sink);
            }
        }
        if any {
            self.backoff.reset()
        } else {
            self.backoff.lengthen()
        }
        any
    }

    fn pull(&mut self, (peer, rail): (Peer, usize), sink: &mut impl Sink) -> bool {
        let Some(link) = link(&mut self.links, peer) else { return false };
        let count = link.pull(rail, &mut self.common, sink);
        list(&mut self.listed, peer, link);
        count > 0
    }

    fn visit_listed(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        self.listed.retain(|&peer| {
            let Some(link) = link(&mut self.links, peer) else { return false };
            if link.end.is_none() {
                any |= link.push(&mut self.common).map_err(|cause| link.stop(cause)) == Ok(true);
            }
            if link.end.is_some() {
                // A connection that has ended stays readable, and would never let the engine sleep.
                link.rails.iter().for_each(|rail| _ = self.sockets.delete(&rail.socket));
            }
            if let Some(End::Fault(error)) = &link.end {
                sink.failed(peer, error.clone());
                (link.end, any) = (Some(End::Reported), true);
            }
            link.listed = link.end.is_none() && link.needs_visit();
            link.listed
        });
        any
    }

    fn watch_awaited(&mut self, events: EpollFlags) {
        for &(peer, rail) in &self.awaited {
            if let Some(link) = link(&mut self.links, peer) {
                _ = self.sockets.modify(&link.rails[rail].socket, &mut event((peer, rail), events));
            }
        }
    }
}

impl Endpoint for Tcp {
    fn card(&self) -> Card {
        Card::default()
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        let none = || Error::new(ErrorKind::Unreachable, "tcp needs a connection to the peer");
        let socket = Socket(contact.socket.ok_or_else(none)?);
        let rail = (peer, link(&mut self.links, peer).map_or(0, |link| link.rails.len()));
        let watched = self.sockets.add(&socket, event(rail, EpollFlags::EPOLLIN));
        watched.map_err(|cause| Error::system("watch a connection", cause))?;
        self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
        self.links[peer.index()].get_or_insert_with(|| Box::new(Link::new(peer))).add_rail(socket);
        self.rails.push(rail);
        self.common.buffer.resize(2 * MAX_PAYLOAD, 0);
        self.backoff.reset();
        let mut reach = Reach::new(MAX_PAYLOAD, self.eager_limit);
        reach.transfers = Rights::READ;
        Ok(reach)
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        let Some(mut link) = self.links.get_mut(peer.index()).and_then(Option::take) else {
            return;
        };
        link.drain(&mut self.common, sink);
        link.rails.iter().for_each(|rail| _ = self.sockets.delete(&rail.socket));
        self.rails.retain(|rail| rail.0 != peer);
        self.listed.retain(|&other| other != peer);
    }

    #[inline]
    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        let fill = |room: &mut [u8]| {
            let room = room[..capacity].as_mut_ptr().cast();
            // SAFETY: the same bytes, which only the kernel reads before they are overwritten.
            fill(unsafe { std::slice::from_raw_parts_mut(room, capacity) }).min(capacity)
        };
        self.emit(peer, header, fill, [][..].into())
    }

    #[inline(never)]
    fn send(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        let copied = if payload.len() <= LONGEST_COPIED { payload.len() } else { 0 };
        let fill = move |room: &mut [u8]| {
            payload.take(copied).copy_to(room);
            copied
        };
        self.emit(peer, header, fill, payload.skip(copied))
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        if self.rails.is_empty() {
            return false;
        }
        self.polls = self.polls.wrapping_add(1);
        !self.backoff.skips() && self.poll_sockets(sink)
    }

    fn flushed(&mut self, peer: Peer) -> bool {
        // Closing a socket with unread bytes resets it, and what is lost is then not sent again.
        let delivered = |it: &link::Rail| it.writer.is_idle() && it.socket.unacknowledged() == 0;
        let flushed = link(&mut self.links, peer).is_none_or(|it| it.rails.iter().all(delivered));
        self.flushing |= !flushed;
        flushed
    }

    unsafe fn register(&mut self, span: Span, rights: Rights) -> Result<Registration> {
        if rights != Rights::READ {
            return Err(Error::new(ErrorKind::Unsupported, "tcp lets peers read, and no more"));
        }
        let key = self.next_key;
        self.next_key += 1;
        self.common.regions.insert(key, span);
        Ok(Registration { key, handle: key })
    }

    fn deregister(&mut self, Registration { key, .. }: Registration) {
        self.common.regions.remove(&key);
        for &peer in &self.listed {
            let Some(link) = link(&mut self.links, peer) else { continue };
            link.transfers.withdraw(key);
            link.rails.iter_mut().for_each(|rail| rail.writer.give_back(key));
        }
    }

    unsafe fn start(&mut self, peer: Peer, transfer: &Transfer) -> bool {
        let Some(link) = link(&mut self.links, peer) else { return false };
        let request = (transfer.operation == Operation::Get).then(|| link.transfers.ask(transfer));
        let Some((mut head, range)) = request.flatten() else { return false };
        if link.end.is_none() {
            link.rails[0].writer.mark(&mut head, self.polls);
            link.send(&head, [head.as_bytes().into(), range.as_bytes().into()]);
        }
        list(&mut self.listed, peer, link);
        self.backoff.reset();
        true
    }

    fn arm(&mut self) -> Rest {
        self.backoff.interrupt();
        self.awaited.clear();
        for &peer in &self.listed {
            let Some(link) = link(&mut self.links, peer) else { continue };
            if link.end.is_some() {
                return Rest::Busy;
            }
            link.acknowledge(true);
            let writing =
                |&rail: &usize| link.transfers.is_owing() || !link.rails[rail].writer.is_idle();
            self.awaited.extend((0..link.rails.len()).filter(writing).map(|rail| (peer, rail)));
        }
        self.watch_awaited(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT);
        if std::mem::take(&mut self.flushing) { Rest::Timed } else { Rest::UntilWoken }
    }

    fn disarm(&mut self) {
        self.backoff.interrupt();
        self.watch_awaited(EpollFlags::EPOLLIN);
        self.awaited.clear();
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.sockets.0.as_fd())
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        report("bytes_received_in_place", self.common.bytes_in_place);
        report("bytes_sent_on_other_rails", self.common.bytes_on_other_rails);
    }
}
