//! `verbs`: InfiniBand and RoCE through libibverbs, as a plugin.
//!
//! A peer has one reliable connection for frames, which arrive in a receive queue that all peers
//! share. Transfers go by RDMA on lanes of their own.

mod budget;
mod buffers;
mod calls;
mod completions;
mod inbox;
mod lane;
mod link;
mod outbox;
mod pairing;
mod progress;
mod queue;
mod station;
mod transfers;
mod wire;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use halyard_config::{Settings, warn_once};
use halyard_hal::plugin::Backend;
use halyard_hal::{
    Card, Contact, Endpoint, Error, ErrorKind, Header, Payload, Peer, Reach, Registration, Rest,
    Result, Rights, Sink, Span, Transfer,
};
use halyard_rdma::Memory;

use buffers::MAX_PAYLOAD;
use link::{Ended, Link};
use outbox::Outbox;
use pairing::Places;
use station::{Station, Stations};

halyard_hal::export_backend!(Verbs);

#[derive(Default)]
struct Links(Vec<Option<Box<Link>>>);

impl Links {
    #[inline]
    fn get(&mut self, peer: Peer) -> Option<&mut Link> {
        self.0.get_mut(peer.index())?.as_deref_mut()
    }
}

/// Queues end before memory does, and both before their stations.
struct Verbs {
    links: Links,
    registrations: BTreeMap<u64, (Memory, Option<Memory>)>,
    stations: Stations,
    one_sided: bool,
    ended: Ended,
    failures: Vec<(Peer, Error)>,
    /// The peers with notes that wait for room.
    noting: Vec<Peer>,
    /// How many links still have their socket.
    listening: usize,
    /// Whether transfers have started, and the last one did not have to wait for its lane to open.
    is_flowing: bool,
    places: Places,
    serial: u64,
}

impl Backend for Verbs {
    const NETWORK: bool = true;

    fn open(settings: &Settings) -> Result<Self> {
        let mut this = Self::new(settings, false)?;
        // Now, while a memlock limit can still make the job choose another backend.
        this.stations.open_inbox(0).map(|()| this)
    }

    fn open_one_sided(settings: &Settings) -> Result<Self> {
        let mut this = Self::new(settings, true)?;
        this.stations.open(0)?;
        Ok(this)
    }
}

impl Verbs {
    fn new(settings: &Settings, one_sided: bool) -> Result<Self> {
        Ok(Self {
            links: Links::default(),
            registrations: BTreeMap::new(),
            stations: Stations::new(settings)?,
            one_sided,
            ended: Ended::new(),
            failures: Vec::new(),
            noting: Vec::new(),
            listening: 0,
            is_flowing: false,
            places: Places::default(),
            serial: 0,
        })
    }

    /// Runs `post` on the outbox of `peer` if that has room, and says whether it posted.
    #[inline]
    fn with_room(
        &mut self,
        peer: Peer,
        post: impl FnOnce(&mut Outbox, &mut Station) -> Result<bool>,
    ) -> bool {
        loop {
            let Some(outbox) = self.links.get(peer).and_then(|link| link.outbox.as_mut()) else {
                return false;
            };
            let port = outbox.queue.port;
            if outbox.has_room(self.stations.at(port)) {
                let posted = post(outbox, self.stations.at(port));
                // A frame that the device refused counts as sent, and its peer as failed.
                return posted.unwrap_or_else(|error| {
                    self.settle(peer, Err(error));
                    true
                });
            }
            // A program may send many messages and never poll.
            if !outbox.is_open || !self.reap(port) {
                return false;
            }
        }
    }
}

impl Endpoint for Verbs {
    fn card(&self) -> Card {
        Card { bytes: wire::card(&self.stations.ports), descriptor: None }
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        if self.links.get(peer).is_some() {
            return Err(Error::new(ErrorKind::Invalid, format_args!("{peer} is attached already")));
        }
        let link = Link::new(&mut self.stations, peer, &contact, !self.one_sided)?;
        self.links.0.resize_with(self.links.0.len().max(peer.index() + 1), || None);
        self.links.0[peer.index()] = Some(link.into());
        self.listening += 1;
        let mut transfers = Rights::all();
        transfers.set(Rights::ATOMIC, self.stations.at(0).has_atomics());
        let mut reach = Reach::new(MAX_PAYLOAD, self.stations.settings.verbs_eager_limit);
        reach.transfers = transfers;
        Ok(reach)
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        // Destroying a queue pair discards the completions of frames that have arrived.
        if let Some(outbox) = self.links.get(peer).and_then(|link| link.outbox.as_mut()) {
            outbox.is_open = false;
            outbox.queue.stop(&self.stations);
            self.receive_all(sink);
        }
        let Some(link) = self.links.0.get_mut(peer.index()).and_then(Option::take) else { return };
        self.listening -= usize::from(link.is_listening());
        let port = link.outbox.as_ref().map(|outbox| outbox.queue.port);
        link.close(&mut self.stations);
        if let Some(port) = port {
            self.reclaim(port, peer, sink);
        }
        self.ended.retain(|ended| ended.0 != peer);
        self.failures.retain(|failure| failure.0 != peer);
    }

    #[inline]
    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        self.with_room(peer, |outbox, station| outbox.send_with(station, header, capacity, fill))
    }

    #[inline]
    fn send(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        self.with_room(peer, |outbox, station| outbox.send(station, header, payload))
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = self.expects_notes() && self.read_sockets();
        for port in 0..self.stations.ports.len() {
            if self.receive(port, sink) {
                self.refill(port);
                any = true;
            }
            any |= self.reap(port);
        }
        if !self.noting.is_empty() {
            self.send_notes();
        }
        any | self.report(sink)
    }

    fn flushed(&mut self, peer: Peer) -> bool {
        let Some(outbox) = self.links.get(peer).and_then(|link| link.outbox.as_mut()) else {
            return true;
        };
        outbox.flush(self.stations.at(outbox.queue.port)).unwrap_or_else(|error| {
            self.settle(peer, Err(error));
            false
        })
    }

    unsafe fn register(&mut self, span: Span, rights: Rights) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.expose(span, rights) }
    }

    fn deregister(&mut self, registration: Registration) {
        self.registrations.remove(&registration.handle);
    }

    #[inline]
    unsafe fn start(&mut self, peer: Peer, transfer: &Transfer) -> bool {
        // Nothing may pass a failure that the caller has yet to hear of.
        if self.one_sided && self.ended.iter().any(|it| it.0 == peer && it.2.is_err()) {
            return false;
        }
        // SAFETY: the caller's promise.
        let taken = unsafe { self.try_start(peer, transfer) }.unwrap_or_else(|error| {
            if !self.one_sided {
                warn_once!("{error}. Long messages are copied instead");
            } else if self.links.get(peer).is_some_and(|link| link.is_transferring()) {
                return false;
            }
            self.ended.push_back((peer, transfer.ticket, Err(error)));
            true
        });
        self.is_flowing = taken || self.links.get(peer).is_some_and(|link| !link.is_opening());
        if !taken {
            self.note_later(peer);
        }
        taken
    }

    fn arm(&mut self) -> Rest {
        if !self.ended.is_empty() || !self.failures.is_empty() {
            return Rest::Busy;
        }
        // With no peer the host does not poll, so nobody would take the events.
        if self.links.0.is_empty() {
            return Rest::UntilWoken;
        }
        halyard_rdma::sweep_cache();
        // A socket that hangs up ends the sleep, and the poll after it must look.
        self.is_flowing = false;
        let inboxes =
            self.stations.iter().filter_map(|it| it.inbox.as_ref().map(|it| &it.completions));
        let mut queues = self.stations.iter().map(|station| &station.sent).chain(inboxes);
        if queues.all(|queue| queue.arm()) { Rest::UntilWoken } else { Rest::Timed }
    }

    fn disarm(&mut self) {
        for port in 0..self.stations.ports.len() {
            if let Some(station) = self.stations.get(port).filter(|_| !self.links.0.is_empty()) {
                station.counters.wake_ups += station.channel.clear();
            }
        }
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.stations.events.0.as_fd())
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        self.stations.iter().for_each(|station| station.counters.report(report));
        halyard_rdma::report_cache(report);
    }
}
