//! The native path: puts, gets and atomics that the two NICs carry out between them.
//!
//! A context has a NIC port of its own, and a connection on it to each peer that it uses so. The
//! peer's service thread makes the far end, and registers each region when it is first asked for.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};

use halyard_config::{debug, warn_once};
use halyard_hal::lock::Mutex;
use halyard_hal::{Card, Contact, Endpoint, Error, ErrorKind, Exchange, Peer, Rest, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::{IntoBytes, transmute};

use super::{Router, Slot};
use crate::one_sided::action::Action;
use crate::one_sided::atomic::AnyAtomic;
use crate::one_sided::flights::{Landing, Place};
use crate::one_sided::key::Access;
use crate::one_sided::link::{Operation, Step};
use crate::one_sided::nic::Port;
use crate::one_sided::wire::{BRIDGE, EXPOSE, Exposure, Greeting, Request};
use crate::one_sided::{Atomic, AtomicDomain, Key, Location, Notify, Path};

/// The most regions of one peer whose keys a context remembers.
const MOST_REGIONS: usize = 4096;
/// Idle polls between two looks at whether the peers are alive.
const POLLS_PER_CHECK: u32 = 256;

/// What a connection knows of the way to its peer's NIC.
#[derive(Debug, Default)]
pub(super) struct Native {
    /// Whether the two NICs are joined, once that has been tried.
    is_joined: Option<bool>,
    /// The key and the first byte of each region, unless the NIC cannot reach it.
    regions: BTreeMap<u64, Option<(Key, Place)>>,
}

impl Router {
    /// Where the peer's NIC would carry out `action`, if it is the one to.
    #[inline]
    pub(super) fn place(&mut self, at: Location, action: &Action) -> Result<Option<Place>> {
        let is_atomic = matches!(action, Action::Atomic(..));
        let suits = |key: &Key| !is_atomic || key.atomic_domain == AtomicDomain::Nic;
        let attached = at.remote.map(|remote| &remote.key);
        if !self.domain.0.table.nic.is_allowed() || !attached.is_none_or(suits) {
            return Ok(None);
        }
        if action.on_gpu().is_some_and(|span| !self.domain.0.table.gpu.suits_nic(span)) {
            return Ok(None);
        }
        let (access, connection) = (at.access(action), self.connect(at.peer)?);
        // On one machine, only atomics in the NIC's domain have anything to gain.
        let gains = connection.link.is_only_path() || (is_atomic && attached.is_some());
        if !gains || connection.native.is_joined == Some(false) {
            return Ok(None);
        }
        let region = match connection.native.regions.get(&access.key) {
            Some(&known) => known,
            None => self.learn(at.peer, access.key)?,
        };
        Ok(region.filter(|(key, _)| suits(key)).and_then(|(key, start)| {
            let offset = key.admit(access).ok()? as u64;
            Some(Place { address: start.address.wrapping_add(offset), ..start })
        }))
    }

    #[cold]
    fn learn(&mut self, peer: Peer, id: u64) -> Result<Option<(Key, Place)>> {
        let exposure = match self.ask::<Exposure>(peer, EXPOSE, id) {
            // The served path will say what is wrong with the key.
            Err(error) if error.kind() == ErrorKind::Access => return Ok(None),
            answer => answer?.0,
        };
        let place = Place { address: exposure.address.get(), key: exposure.nic_key.get() };
        let region = Key::unpack(&exposure.key).ok().map(|key| (key, place));
        if region.is_some() && self.connect(peer)?.native.is_joined.is_none() {
            let explain =
                |error| warn_once!("one-sided operations to {peer} do without RDMA: {error}");
            self.connect(peer)?.native.is_joined = Some(self.join(peer).map_err(explain).is_ok());
        }
        let native = &mut self.connect(peer)?.native;
        if native.regions.len() == MOST_REGIONS {
            native.regions.clear();
        }
        let region = region.filter(|_| native.is_joined == Some(true));
        native.regions.insert(id, region);
        Ok(region)
    }

    /// Opens a second channel to `peer`, and leaves it to the two plugins.
    fn join(&mut self, peer: Peer) -> Result<()> {
        let port = match &mut self.port {
            Some(port) => port.get_mut(),
            none => none.insert(Mutex::new(self.domain.0.table.nic.open_port()?)).get_mut(),
        };
        let socket = self.domain.0.service.open_channel(peer, None)?.socket;
        let (card, known_as) = (Card::default(), peer);
        let contact = Contact::new(card, known_as, Some(socket.clone()));
        let mut exchange = Exchange::new(&contact)?;
        exchange.send(
            &[Request::question(BRIDGE, 0).as_bytes(), port.greeting().as_bytes()].concat(),
        )?;
        loop {
            if let Some(answer) = exchange.receive::<{ size_of::<Greeting>() }>()? {
                let greeting: Greeting = transmute!(answer);
                return port.attach(peer, &greeting, socket);
            }
            _ = poll(&mut [PollFd::new(exchange.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
    }

    /// Starts `step` at `place`, and then `signal` by whichever path suits that.
    ///
    /// # Safety
    /// As for [`Router::try_mapped`].
    pub(super) unsafe fn send_natively(
        &mut self,
        peer: Peer,
        (step, place): (Step, Place),
        signal: Option<(Location, Action)>,
        notify: Notify,
    ) -> Result<()> {
        let signal_place = match signal {
            Some((at, update @ Action::Atomic(atomic, _))) if atomic.as_transfer().is_some() => {
                self.place(at, &update)?
            }
            _ => None,
        };
        match step.1 {
            Action::Atomic(atomic, result) if atomic.as_transfer().is_none() => {
                let earlier = self.swap_until_done(peer, step.0, place, atomic)?;
                // SAFETY: the caller's promise.
                unsafe { atomic.deliver(earlier, result) };
                self.reports.finish(notify, peer, Ok(()));
            }
            _ => {
                let signal = signal.map(|(at, update)| (at.access(&update), update));
                // SAFETY: the caller's promise.
                unsafe {
                    self.launch(peer, Operation::new(step, signal, notify), place, signal_place)
                }?;
            }
        }
        self.tally.count(Path::Native, step.1.length());
        if signal_place.is_some() {
            self.tally.count(Path::Native, size_of::<u64>());
        }
        Ok(())
    }

    /// Runs an atomic that NICs lack. It waits, so that no later one can pass it.
    fn swap_until_done(
        &mut self,
        peer: Peer,
        access: Access,
        place: Place,
        atomic: AnyAtomic,
    ) -> Result<u64> {
        let word = Access { address: access.address & !7, length: 8, ..access };
        let aligned = Place { address: place.address & !7, ..place };
        atomic.by_swapping(place.address, |expected, new| {
            let mut found = 0u64;
            let swap = AnyAtomic::new(Atomic::CompareSwap { expected, new });
            let step = (word, Action::Atomic(swap, (&raw mut found).cast()));
            // SAFETY: `outcome` ends the loan.
            unsafe {
                self.launch(peer, Operation::new(step, None, Notify::CALLER), aligned, None)
            }?;
            self.outcome().map(|()| found)
        })
    }

    unsafe fn launch(
        &mut self,
        peer: Peer,
        operation: Operation,
        place: Place,
        signal: Option<Place>,
    ) -> Result<()> {
        let is_atomic = signal.is_some() || matches!(operation.step.1, Action::Atomic(..));
        if is_atomic || self.connect(peer)?.link.is_fenced() {
            self.settle(|link| link.peer() != peer || !link.has_served());
        }
        self.enlist(peer)?;
        // SAFETY: the caller's promise.
        unsafe { self.connect(peer)?.link.flights.push(operation, place, signal) };
        // The flights go if the peer is lost or its NIC refuses, and then nothing is left to start.
        self.wait_for(None, |router| {
            let (Slot::Open(connection), Some(port)) =
                (&mut router.slots[peer.index()], &mut router.port)
            else {
                return true;
            };
            // SAFETY: the caller's promise, or the flight has a copy of its source.
            let mut start =
                |transfer: &mut _| unsafe { port.get_mut().plugin.start(peer, transfer) };
            let mut unstarted = connection.link.flights.unstarted.iter_mut();
            unstarted.all(|transfer| transfer.is_none() || transfer.take_if(&mut start).is_some())
        });
        Ok(())
    }

    pub(super) fn has_flights(&self) -> bool {
        self.port.is_some() && self.busy_links().any(|link| link.flights.len() > 0)
    }

    /// Takes what the NIC has finished, and says whether anything happened.
    pub(super) fn advance_natively(&mut self) -> bool {
        let Some(port) = self.port.as_mut().map(Mutex::get_mut) else { return false };
        if !port.poll() {
            self.idle_polls += 1;
            return self.idle_polls.is_multiple_of(POLLS_PER_CHECK) && self.drop_the_dead();
        }
        let mut news = std::mem::take(&mut port.news);
        self.idle_polls = 0;
        for (peer, ticket, result) in news.finished.drain(..) {
            self.land(peer, ticket, result);
        }
        for (peer, cause) in news.failed.drain(..) {
            self.lose_natively(peer, &cause);
        }
        self.port.iter_mut().zip([news]).for_each(|(port, news)| port.get_mut().news = news);
        let Self { busy, slots, .. } = self;
        busy.retain(|peer| matches!(&slots[peer.index()], Slot::Open(it) if it.link.pending() > 0));
        true
    }

    /// A NIC would go on trying for seconds, and the channel tells at once.
    #[cold]
    fn drop_the_dead(&mut self) -> bool {
        let dead = self.busy_links().find(|link| link.flights.len() > 0 && link.is_hung_up());
        let dead = dead.map(|link| link.peer());
        dead.inspect(|&peer| self.lose(peer, &std::io::ErrorKind::UnexpectedEof.into())).is_some()
    }

    fn land(&mut self, peer: Peer, ticket: u64, result: Result<()>) {
        let Slot::Open(connection) = &mut self.slots[peer.index()] else { return };
        let (link, native) = (&mut connection.link, &mut connection.native);
        if !link.flights.is_due(ticket) {
            return;
        }
        let Err(error) = result else {
            return match link.flights.land() {
                Landing::Nothing => {}
                Landing::Finished(operation) => operation.finish(peer, &mut self.reports),
                Landing::ToServe(signal) => link.serve_instead([signal], &self.tally),
            };
        };
        match error.kind() {
            // It may have taken effect, so it cannot be tried again.
            ErrorKind::PeerLost => return self.lose_natively(peer, &error),
            ErrorKind::Access => debug!("{peer} will serve what its NIC refused: {error}"),
            _ => warn_once!("one-sided operations to {peer} are served instead of native: {error}"),
        }
        match error.kind() {
            ErrorKind::Access => native.regions.clear(),
            ErrorKind::Unreachable => native.is_joined = Some(false),
            _ => {}
        }
        let flights: Vec<_> = link.flights.give_up().collect();
        link.serve_instead(flights, &self.tally);
    }

    fn lose_natively(&mut self, peer: Peer, cause: &Error) {
        if self.link(peer).is_some_and(|link| link.is_hung_up()) {
            return self.lose(peer, &std::io::ErrorKind::UnexpectedEof.into());
        }
        let name = self.domain.0.service.describe(peer);
        self.end(peer, Error::new(ErrorKind::PeerLost, format_args!("lost {name}: {cause}")));
    }

    /// Asks the NIC to end the coming sleep. `None` says that there is work now.
    pub(super) fn arm(&mut self) -> Option<libc::pollfd> {
        let Port { plugin, .. } = self.port.as_mut()?.get_mut();
        plugin.disarm();
        let fd = plugin.wait_descriptor().map_or(-1, |it| it.as_raw_fd());
        let is_idle = plugin.arm() != Rest::Busy && !self.advance_natively();
        is_idle.then_some(libc::pollfd { fd, events: libc::POLLIN, revents: 0 })
    }
}
