//! Picks each operation's path, and keeps a context's connections.
//!
//! The order is: a mapping, cross-memory attach or CUDA IPC, the NIC, the peer's service thread. The
//! first two finish within the call, so only links have pending operations.

mod gpu;
mod native;

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use std::{io, thread};

use halyard_config::{info, warn_once};
use halyard_hal::lock::{Mutex, SleepLock};
use halyard_hal::{Descriptor, Error, Peer, Result, Span};
use zerocopy::{FromBytes, IntoBytes};

use self::gpu::KnownShares;
use self::native::Native;
use super::action::Action;
use super::board::{Board, SEATS};
use super::cross_memory::Process;
use super::key::Access;
use super::link::{Link, Operation, Step};
use super::neighbour::{Attempt, Neighbour};
use super::nic::Port;
use super::notify::Reports;
use super::segment::View;
use super::tally::Tally;
use super::wire::{HELLO, MAP, Mapping, Welcome};
use super::{AnnouncedWait, AtomicDomain, Context, Domain, Key, Location, Notify, Path};
use crate::service::OURSELVES;
use crate::wait::{Pace, Pacer};

/// Yields before a wait for a service thread sleeps. Most replies come sooner than a wake-up would.
const YIELDS: u32 = 200;
/// How long a wait for the NIC polls before it sleeps.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// How often a sleeping wait looks at its deadline.
const NAP_MILLISECONDS: libc::c_int = 100;

#[derive(Debug, Default)]
enum Slot {
    #[default]
    Unused,
    Open(Box<Connection>),
    Lost(Error),
}

#[derive(Debug)]
struct Connection {
    link: Link,
    shortcut: Shortcut,
    native: Native,
    shares: KnownShares,
}

#[derive(Debug)]
enum Shortcut {
    None,
    /// The peer is this endpoint.
    Own,
    Neighbour(Neighbour),
}

#[derive(Debug)]
pub(super) struct Router {
    pub reports: Reports,
    /// Opened at first use. It ends before the operations do whose memory it may be using. The
    /// lock is never taken: it only lets threads share a reference to the context.
    port: Option<Mutex<SleepLock, Port>>,
    /// Polls of it since one found anything.
    idle_polls: u32,
    /// The peers with pending operations.
    busy: Vec<Peer>,
    tally: Arc<Tally>,
    /// By peer number.
    slots: Vec<Slot>,
    /// How many more connections may open before idle ones are checked for dead peers.
    until_sweep: usize,
    domain: Domain,
}

impl Router {
    pub fn new(domain: Domain) -> Self {
        let (reports, tally) = (Reports::default(), domain.0.tallies.lease());
        let (busy, slots) = (Vec::new(), Vec::new());
        Self { reports, port: None, idle_polls: 0, busy, tally, slots, until_sweep: 0, domain }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    /// Carries out `action` if `at` is mapped and allows it. Only this is inlined into callers.
    ///
    /// # Safety
    /// The action's local memory is valid as the [`Context`] call that made it demands.
    #[inline(always)]
    unsafe fn try_mapped(&mut self, at: Location, action: Action) -> bool {
        let Some(target) = at.mapped(&action) else { return false };
        // SAFETY: the caller's promise, and the view admits it.
        unsafe { action.apply(target) };
        self.tally.count(Path::Mapped, action.length());
        true
    }

    /// # Safety
    /// As for [`Router::try_mapped`].
    #[inline(always)]
    pub unsafe fn start(&mut self, at: Location, action: Action, notify: Notify) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if action.may_be_on_gpu() {
                return self.start_unsettled(at, action, None, notify);
            }
            if !self.try_mapped(at, action) {
                return self.start_unmapped(at, action, None, notify);
            }
        }
        self.reports.finish(notify, at.peer, Ok(()));
        Ok(())
    }

    /// # Safety
    /// As for [`Router::try_mapped`].
    #[inline(always)]
    pub unsafe fn start_signalled(
        &mut self,
        to: Location,
        put: Action,
        signal: Location,
        update: Action,
        notify: Notify,
    ) -> Result<()> {
        if signal.mapped(&update).is_none() {
            signal.check(&update)?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            if put.may_be_on_gpu() {
                return self.start_unsettled(to, put, Some((signal, update)), notify);
            }
            if self.try_mapped(to, put) {
                return self.start(signal, update, notify);
            }
            self.start_unmapped(to, put, Some((signal, update)), notify)
        }
    }

    #[inline(never)]
    unsafe fn start_unmapped(
        &mut self,
        at: Location,
        action: Action,
        signal: Option<(Location, Action)>,
        notify: Notify,
    ) -> Result<()> {
        at.check(&action)?;
        let (peer, access) = (at.peer, at.access(&action));
        // SAFETY: the caller's promise.
        unsafe {
            let shortcut = match action.on_gpu() {
                Some(local) => self.take_gpu_shortcut(at, action, local),
                None => self.take_shortcut(peer, access, action, at.remote.is_none()),
            };
            let Some(path) = shortcut? else {
                if let Some(place) = self.place(at, &action)? {
                    return self.send_natively(peer, ((access, action), place), signal, notify);
                }
                // The signal follows its data down the stream, even if its word is mapped.
                let signal = signal.map(|(signal, update)| (signal.access(&update), update));
                return self.send(peer, (access, action), signal, notify);
            };
            self.tally.count(path, action.length());
            if let Some((signal, update)) = signal {
                return self.start(signal, update, notify);
            }
        }
        self.reports.finish(notify, peer, Ok(()));
        Ok(())
    }

    unsafe fn take_shortcut(
        &mut self,
        peer: Peer,
        access: Access,
        action: Action,
        bare: bool,
    ) -> Result<Option<Path>> {
        let may_map = bare && self.domain.0.table.mapping;
        let attempt = match &mut self.connect(peer)?.shortcut {
            Shortcut::None => return Ok(None),
            Shortcut::Own => self.domain.0.table.find(access.key).and_then(|entry| {
                let target = entry.reach(entry.key, access, action.length())?;
                // SAFETY: the caller's promise, and the entry is held and admits it.
                unsafe { self.domain.0.table.apply(&entry, action, target) }?;
                let by_nic =
                    !entry.key.suits_cpu(&action) && entry.key.atomic_domain == AtomicDomain::Nic;
                Ok(Attempt::Done(if by_nic { Path::Native } else { Path::Mapped }))
            }),
            // SAFETY: the caller's promise.
            Shortcut::Neighbour(neighbour) => unsafe {
                neighbour.attempt(access, &action, may_map)
            },
        };
        match attempt.map_err(|refusal| refusal.explain(peer, access))? {
            Attempt::Done(path) => Ok(Some(path)),
            Attempt::Declined => Ok(None),
            Attempt::MapFirst => {
                let view = self.view(peer, access.key)?;
                if let Shortcut::Neighbour(neighbour) = &mut self.connect(peer)?.shortcut {
                    neighbour.remember(access.key, view);
                }
                // SAFETY: the caller's promise.
                unsafe { self.take_shortcut(peer, access, action, false) }
            }
        }
    }

    unsafe fn send(
        &mut self,
        peer: Peer,
        step: Step,
        signal: Option<Step>,
        notify: Notify,
    ) -> Result<()> {
        let operation = Operation::new(step, signal, notify);
        let passes = |link: &Link| {
            let flights = &link.flights;
            (link.fenced && flights.len() > 0) || (operation.has_atomic() && flights.has_atomics())
        };
        self.settle(|link| {
            link.peer() != peer || (link.pending() < Context::MAX_PENDING && !passes(link))
        });
        self.connect(peer)?;
        operation.count_served(&self.tally);
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(peer, operation) }
    }

    /// Notes that `peer` is about to have an operation pending.
    fn enlist(&mut self, peer: Peer) -> Result<()> {
        let link = &mut self.connect(peer)?.link;
        if link.pending() == 0 {
            link.fenced = false;
            self.busy.push(peer);
        }
        Ok(())
    }

    /// See [`Context::fence`].
    #[inline]
    pub fn fence(&mut self) {
        // Each path keeps its own order. Only a direct access to a local peer cannot be held back.
        self.settle(Link::is_only_path);
        for peer in &self.busy {
            if let Slot::Open(connection) = &mut self.slots[peer.index()] {
                connection.link.fenced = true;
            }
        }
    }

    unsafe fn enqueue(&mut self, peer: Peer, operation: Operation) -> Result<()> {
        self.enlist(peer)?;
        // SAFETY: the caller's promise.
        if let Err(cause) = unsafe { self.connect(peer)?.link.start(operation) } {
            self.lose(peer, &cause);
        }
        Ok(())
    }

    /// Waits for the operation that the blocking call in progress has just started.
    #[inline]
    pub fn outcome(&mut self) -> Result<()> {
        self.settle(|link| !link.is_awaited());
        self.reports.for_caller.take().map_or(Ok(()), Err)
    }

    /// Puts a question to the service thread of `peer`, and waits for the answer.
    fn ask<Answer>(&mut self, peer: Peer, kind: u8, id: u64) -> Result<(Answer, Option<Descriptor>)>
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
    fn connect(&mut self, peer: Peer) -> Result<&mut Connection> {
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

    fn link(&self, peer: Peer) -> Option<&Link> {
        match self.slots.get(peer.index())? {
            Slot::Open(connection) => Some(&connection.link),
            _ => None,
        }
    }

    fn busy_links(&self) -> impl Iterator<Item = &Link> {
        self.busy.iter().filter_map(|&peer| self.link(peer))
    }

    #[cold]
    fn lose(&mut self, peer: Peer, cause: &io::Error) {
        self.end(peer, self.domain.0.service.loss(peer, cause));
    }

    fn end(&mut self, peer: Peer, error: Error) {
        self.port.iter_mut().for_each(|port| port.get_mut().detach(peer));
        let lost = Slot::Lost(error.clone());
        if let Slot::Open(connection) = std::mem::replace(&mut self.slots[peer.index()], lost) {
            connection.link.fail(&error, &mut self.reports);
        }
        self.busy.retain(|&other| other != peer);
    }

    pub fn progress(&mut self) -> bool {
        let mut moved = self.has_flights() && self.advance_natively();
        // Backwards, since each step may remove its own peer.
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            let Slot::Open(connection) = &mut self.slots[peer.index()] else { continue };
            match connection.link.advance(&mut self.reports) {
                Ok(false) => continue,
                Ok(true) if connection.link.pending() == 0 => _ = self.busy.swap_remove(index),
                Ok(true) => {}
                Err(cause) => self.lose(peer, &cause),
            }
            moved = true;
        }
        moved
    }

    /// Waits until each link is idle or `settled`.
    #[inline]
    pub fn settle(&mut self, settled: impl Fn(&Link) -> bool) {
        if !self.is_idle() {
            self.wait(&settled, None);
        }
    }

    fn wait(&mut self, settled: &dyn Fn(&Link) -> bool, deadline: Option<Instant>) {
        self.wait_for(deadline, |router| router.busy_links().all(settled));
    }

    #[inline]
    fn wait_for(&mut self, deadline: Option<Instant>, mut done: impl FnMut(&mut Self) -> bool) {
        let (mut yields, mut pacer) = (0, Pacer::new(SPIN_TIME));
        let (mut has_napped, mut announced) = (false, None);
        let mut nap = |router: &Self, nic| {
            if std::mem::replace(&mut has_napped, true) && announced.is_none() {
                announced =
                    Some(router.announce("one-sided operations", router.busy.first().copied()));
            }
            router.nap(nic);
        };
        while !done(self) && deadline.is_none_or(|it| Instant::now() < it) {
            if self.progress() {
                yields = 0;
                pacer.busy();
            } else if self.has_flights() {
                if pacer.idle() == Pace::Sleep
                    && let Some(nic) = self.arm()
                {
                    nap(self, Some(nic));
                }
            } else if yields < YIELDS {
                yields += 1;
                thread::yield_now();
            } else {
                nap(self, None);
            }
        }
    }

    /// See [`Domain::announce_wait`].
    pub fn announce(&self, what: &str, peer: Option<Peer>) -> AnnouncedWait {
        self.domain.announce_wait(what, peer)
    }

    fn nap(&self, nic: Option<libc::pollfd>) {
        let mut sources: Vec<_> = self.busy_links().map(Link::interest).chain(nic).collect();
        // SAFETY: the list is that long.
        unsafe { libc::poll(sources.as_mut_ptr(), sources.len() as _, NAP_MILLISECONDS) };
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        // In a forked child, what is pending is the parent's, and so are the NIC's queues.
        if self.is_idle() || self.domain.0.service.is_forked() {
            return;
        }
        self.wait(&|_| false, Instant::now().checked_add(self.domain.0.close_timeout));
        if let Some(peer) = self.busy.first() {
            warn_once!("closed a context with operations to {peer} pending: it does not answer");
        }
    }
}

fn arrived(file: Option<Descriptor>) -> io::Result<Descriptor> {
    file.ok_or_else(|| io::Error::other("no descriptor arrived; check the limit on open files"))
}
