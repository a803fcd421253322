//! The safe API. A blocking call borrows its buffer; a nonblocking one owns it until it completes.

mod active;
mod blocking;
mod builder;
mod operations;
mod raw;
mod requests;
mod stream;

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use halyard_hal::lock::{AnyLock, NoLock, RawMutex};
use halyard_hal::{Claim, Envelope, Error, ErrorKind, MatchedQueue, Peer, Result, Selector};

use self::active::Handlers;
pub use self::builder::Builder;
use self::operations::Operations;
pub use self::requests::{Completed, Request};
pub use self::stream::StreamQueue;
use crate::engine::Engine;
use crate::one_sided::Domain;
use crate::slab::Handle;
use crate::wait::{Deadline, Shared};
use crate::{Address, Statistics};

/// One end of any number of conversations.
///
/// It is `Send`, and takes no lock. For use by several threads at once, see [`SharedEndpoint`].
/// Messages move only during its calls. Dropping it is [`Endpoint::close`].
pub struct Endpoint<L: RawMutex = NoLock> {
    shared: Shared<Inner<L>, L>,
}

/// An [`Endpoint`] that is also `Sync`, under the lock that `HALYARD_LOCK` names.
pub type SharedEndpoint = Endpoint<AnyLock>;

struct Inner<L: RawMutex> {
    /// First, so that it has closed before the buffers in `operations` are freed.
    engine: Engine,
    operations: Operations,
    handlers: Handlers<L>,
    /// The newest result and the engine's sightings, as of the last [`Endpoint::arm`].
    armed_with: (Option<Handle>, u64),
}

impl<L: RawMutex> Inner<L> {
    fn new(engine: Engine) -> Self {
        let (operations, handlers) = Default::default();
        Self { engine, operations, handlers, armed_with: (None, 0) }
    }

    /// Whether anything has come since the last call that the program may not have seen: its test
    /// of one request can complete another that it had tested just before. Each thing counts once,
    /// so a result that nobody takes keeps no loop awake.
    fn has_news_since_arming(&mut self) -> bool {
        self.operations.collect(&mut self.engine);
        let (result, sightings) = (self.operations.newest_finished(), self.engine.sightings());
        let earlier = std::mem::replace(&mut self.armed_with, (result, sightings));
        (result.is_some() && result != earlier.0) || sightings != earlier.1
    }
}

impl<L: RawMutex> AsMut<Engine> for Inner<L> {
    #[inline]
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Endpoint {
    /// Starts from the settings of the site file and the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl<L: RawMutex> Endpoint<L> {
    /// What another endpoint needs to reach this one. It prints and parses, and holds a secret.
    pub fn address(&self) -> Address {
        self.shared.lock().engine.address().clone()
    }

    /// The endpoint's one-sided half: its memory regions, and contexts that reach its peers'.
    pub fn domain(&self) -> Domain {
        self.shared.lock().engine.domain()
    }

    /// The peer at `address`. The connection is made when an operation first names it.
    pub fn add_peer(&self, address: &Address) -> Result<Peer> {
        self.shared.lock().engine.add_peer(address)
    }

    /// Forgets `peer` at once: its pending operations fail, and its unreceived messages go.
    /// [`Endpoint::flush`] first if your last sends matter.
    pub fn remove_peer(&self, peer: Peer) -> Result<()> {
        self.shared.lock().engine.remove_peer(peer)
    }

    /// Connects to `peer` now, and not on first use.
    pub fn connect(&self, peer: Peer, deadline: impl Into<Deadline>) -> Result<()> {
        let look = |inner: &mut Inner<L>| {
            inner.engine.connect(peer).map(|done| done.then_some(())).transpose()
        };
        self.block(deadline.into(), look)
            .unwrap_or_else(|| Err(timed_out(format_args!("a connection to {peer}"))))
    }

    /// The address of `peer`, which may be one that dialled in.
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.shared.lock().engine.address_of(peer)
    }

    /// The name of the backend that carries `peer`, once it is connected.
    pub fn backend_of(&self, peer: Peer) -> Option<String> {
        self.shared.lock().engine.backend_of(peer).map(String::from)
    }

    /// The peers that have died, closed or failed and are not yet removed, each with the cause.
    pub fn lost_peers(&self) -> Vec<(Peer, Error)> {
        self.shared.lock().engine.lost_peers().map(|(peer, error)| (peer, error.clone())).collect()
    }

    /// Waits for a message that fits `selector`, and describes it without receiving it.
    /// `None` means that the deadline passed.
    pub fn probe(
        &self,
        selector: Selector,
        deadline: impl Into<Deadline>,
    ) -> Result<Option<Envelope>> {
        self.block(deadline.into(), |inner| inner.engine.probe(selector).transpose()).transpose()
    }

    /// Like [`Endpoint::probe`], and keeps the message for [`Endpoint::start_receive_claimed`].
    pub fn claim(
        &self,
        selector: Selector,
        deadline: impl Into<Deadline>,
    ) -> Result<Option<(Claim, Envelope)>> {
        self.block(deadline.into(), |inner| inner.engine.claim(selector).transpose()).transpose()
    }

    /// Moves every operation forward once, and runs the handlers that are due.
    pub fn progress(&self) {
        if self.shared.poll(|inner| inner.handler_is_due().then_some(())).is_some() {
            self.run_handlers();
        }
    }

    /// Waits until every send is complete, and would arrive even if this process ended.
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let look = |inner: &mut Inner<L>| inner.engine.is_flushed().then_some(());
        self.block(deadline.into(), look).ok_or_else(|| timed_out("pending sends"))
    }

    /// Prepares an event loop to sleep on [`AsFd::as_fd`]. `true` means that the descriptor will
    /// turn readable when there may be work. After `false`, test your requests and try again.
    ///
    /// It serves one loop. Another task or thread that uses the endpoint can take its wake-up.
    pub fn arm(&self) -> bool {
        let mut inner = self.shared.lock();
        !inner.handler_is_due() && !inner.has_news_since_arming() && inner.engine.arm()
    }

    /// The endpoint's counters so far.
    pub fn statistics(&self) -> Statistics {
        self.shared.lock().engine.statistics()
    }

    /// Waits up to `HALYARD_CLOSE_TIMEOUT` for pending sends, and closes. The error tells of sends
    /// that did not get out.
    pub fn close(self) -> Result<()> {
        let inner = self.shared.into_inner();
        inner.engine.close()
    }

    /// Waits until `look` finds something, running handlers meanwhile.
    #[inline(always)]
    fn block<R>(
        &self,
        mut deadline: Deadline,
        mut look: impl FnMut(&mut Inner<L>) -> Option<R>,
    ) -> Option<R> {
        loop {
            let mut found = None;
            let woken = self.shared.wait_on(
                &mut deadline,
                #[inline(always)]
                |inner| {
                    found = look(inner);
                    (found.is_some() || inner.handler_is_due()).then_some(())
                },
            );
            if found.is_some() || woken.is_none() {
                return found;
            }
            self.run_handlers();
            if deadline.has_passed() {
                return look(&mut self.shared.lock());
            }
        }
    }
}

impl<L: RawMutex> AsFd for Endpoint<L> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.descriptor()
    }
}

impl<L: RawMutex> AsRawFd for Endpoint<L> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<L: RawMutex> fmt::Debug for Endpoint<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}

#[cold]
fn timed_out(awaited: impl fmt::Display) -> Error {
    Error::new(ErrorKind::TimedOut, format_args!("the deadline passed while waiting for {awaited}"))
}
