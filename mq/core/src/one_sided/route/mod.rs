//! Picks each operation's path, and starts it there.
//!
//! The order is: a mapping, cross-memory attach or CUDA IPC, the NIC, the peer's service thread. The
//! first two finish within the call, so only links have pending operations.

mod connections;
mod gpu;
mod native;
mod waits;

use std::sync::Arc;

use halyard_hal::lock::{Mutex, SleepLock};
use halyard_hal::{Peer, Result};

use self::connections::{Shortcut, Slot};
use super::action::Action;
use super::key::Access;
use super::link::{Link, Operation, Step};
use super::neighbour::Attempt;
use super::nic::Port;
use super::notify::Reports;
use super::tally::Tally;
use super::{AtomicDomain, Context, Domain, Location, Notify, Path};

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

    unsafe fn enqueue(&mut self, peer: Peer, operation: Operation) -> Result<()> {
        self.enlist(peer)?;
        // SAFETY: the caller's promise.
        if let Err(cause) = unsafe { self.connect(peer)?.link.start(operation) } {
            self.lose(peer, &cause);
        }
        Ok(())
    }
}
