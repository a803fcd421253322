//! Moves a context's pending operations forward, and waits for them.

use std::thread;
use std::time::{Duration, Instant};

use halyard_config::warn_once;
use halyard_hal::{Peer, Result};

use super::{Router, Slot};
use crate::one_sided::AnnouncedWait;
use crate::one_sided::link::Link;
use crate::wait::{Pace, Pacer};

/// Yields before a wait for a service thread sleeps. Most replies come sooner than a wake-up would.
const YIELDS: u32 = 200;
/// How long a wait for the NIC polls before it sleeps.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// How often a sleeping wait looks at its deadline.
const NAP_MILLISECONDS: libc::c_int = 100;

impl Router {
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

    /// Waits for the operation that the blocking call in progress has just started.
    #[inline]
    pub fn outcome(&mut self) -> Result<()> {
        self.settle(|link| !link.is_awaited());
        self.reports.for_caller.take().map_or(Ok(()), Err)
    }

    /// See [`Context::fence`](crate::one_sided::Context::fence).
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
    pub(super) fn wait_for(
        &mut self,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Self) -> bool,
    ) {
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

    /// See [`Domain::announce_wait`](crate::one_sided::Domain::announce_wait).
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
