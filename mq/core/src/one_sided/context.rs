//! Contexts: the calls that start, order and complete operations.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use halyard_hal::{Error, ErrorKind, Peer, Result, Span};

use super::action::Action;
use super::atomic::AnyAtomic;
use super::link::Link;
use super::route::Router;
use super::{Atomic, Completion, Domain, Key, Location, Notify, Pause, Remote, Word};
use crate::Deadline;

/// An independent stream of one-sided operations. It holds no lock and shares none.
///
/// Operations are unordered, except by [`fence`](Self::fence), [`quiet`](Self::quiet) and signals,
/// and except that atomics on one region take effect in the order of their calls.
///
/// A nonblocking call that returns `Err` leaves nothing pending and notifies nobody. It waits for
/// the target's service thread, never for its program, when it is the first to a peer or when that
/// peer has [`MAX_PENDING`](Self::MAX_PENDING) operations pending. Dropping a context completes
/// what is pending.
#[derive(Debug)]
pub struct Context {
    router: Router,
}

impl Context {
    /// A put of at most this many bytes is done with its source when the call returns.
    pub const INJECT_LIMIT: usize = 4096;
    /// How many operations may be on their way to one peer.
    pub const MAX_PENDING: usize = 1024;

    pub(super) fn new(domain: Domain) -> Self {
        Self { router: Router::new(domain) }
    }

    /// Prepares to use the region of `peer` that `key` describes, and maps it if it can.
    pub fn attach(&mut self, peer: Peer, key: &Key) -> Result<Remote> {
        let view = if key.mappable { self.router.view(peer, key.id)? } else { None };
        Ok(Remote { peer, key: view.as_ref().map_or(*key, |view| view.key), view })
    }

    /// Copies `source` to `to`. The bytes arrive with no further call; a quiet waits for that.
    #[inline(always)]
    pub fn put(&mut self, to: Location<'_>, source: &[u8]) -> Result<()> {
        // SAFETY: `flush` ends the loan.
        unsafe { self.start_put(to, Span::of(source), Notify::NONE) }?;
        self.flush(to.peer);
        Ok(())
    }

    /// Like [`put`](Self::put), then runs `update` on `signal`, a 64-bit word at the same peer.
    /// Whoever sees the update sees the bytes, and a put that fails does not signal.
    #[inline(always)]
    pub fn put_signal(
        &mut self,
        to: Location<'_>,
        source: &[u8],
        signal: Location<'_>,
        update: Atomic<u64>,
    ) -> Result<()> {
        // SAFETY: `flush` ends the loan.
        unsafe { self.start_put_signal(to, Span::of(source), signal, update, Notify::NONE) }?;
        self.flush(to.peer);
        Ok(())
    }

    /// Fills `into` from `from`.
    #[inline(always)]
    pub fn get(&mut self, from: Location<'_>, into: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed for the whole call.
        unsafe { self.get_raw(from, Span::of_mut(into)) }
    }

    /// [`get`](Self::get) into any span.
    ///
    /// # Safety
    /// `into` is writable during the call, and apart from the target.
    #[inline(always)]
    pub unsafe fn get_raw(&mut self, from: Location<'_>, into: Span) -> Result<()> {
        // SAFETY: `outcome` ends the loan.
        unsafe { self.start_get(from, into, Notify::CALLER) }?;
        self.router.outcome()
    }

    /// Runs `operation` on the word at `on`. It takes effect with no further call; a quiet waits
    /// for that.
    #[inline(always)]
    pub fn atomic<W: Word>(&mut self, on: Location<'_>, operation: Atomic<W>) -> Result<()> {
        // SAFETY: nothing is lent.
        unsafe { self.start_atomic(on, operation, ptr::null_mut(), Notify::NONE) }?;
        self.flush(on.peer);
        Ok(())
    }

    /// Runs `operation` on the word at `on`, and returns the word's earlier value.
    #[inline(always)]
    pub fn fetch_atomic<W: Word>(&mut self, on: Location<'_>, operation: Atomic<W>) -> Result<W> {
        let mut earlier = W::default();
        // SAFETY: `outcome` ends the loan.
        unsafe { self.start_atomic(on, operation, &raw mut earlier, Notify::CALLER) }?;
        self.router.outcome().map(|()| earlier)
    }

    /// Starts a [`put`](Self::put).
    ///
    /// # Safety
    /// `source` is readable and apart from the target. If it is longer than
    /// [`INJECT_LIMIT`](Self::INJECT_LIMIT), it stays so until the operation completes or
    /// [`flush`](Self::flush) returns.
    #[inline(always)]
    pub unsafe fn start_put(
        &mut self,
        to: Location<'_>,
        source: Span,
        notify: Notify<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.router.start(to, Action::Put(source), notify) }
    }

    /// Starts a [`put_signal`](Self::put_signal), which completes as one operation.
    ///
    /// # Safety
    /// As for [`start_put`](Self::start_put).
    #[inline]
    pub unsafe fn start_put_signal(
        &mut self,
        to: Location<'_>,
        source: Span,
        signal: Location<'_>,
        update: Atomic<u64>,
        notify: Notify<'_>,
    ) -> Result<()> {
        if signal.peer != to.peer {
            let message = format!("a put to {} cannot signal {}", to.peer, signal.peer);
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let update = Action::Atomic(AnyAtomic::new(update), ptr::null_mut());
        // SAFETY: the caller's promise.
        unsafe { self.router.start_signalled(to, Action::Put(source), signal, update, notify) }
    }

    /// Starts a [`get`](Self::get).
    ///
    /// # Safety
    /// `into` is apart from the target, and stays writable and otherwise unused until the
    /// operation completes.
    #[inline(always)]
    pub unsafe fn start_get(
        &mut self,
        from: Location<'_>,
        into: Span,
        notify: Notify<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.router.start(from, Action::Get(into), notify) }
    }

    /// Starts an atomic, which stores the word's earlier value at `result` unless that is null.
    ///
    /// # Safety
    /// `result` is null, or stays writable and otherwise unused until the operation completes.
    #[inline(always)]
    pub unsafe fn start_atomic<W: Word>(
        &mut self,
        on: Location<'_>,
        operation: Atomic<W>,
        result: *mut W,
        notify: Notify<'_>,
    ) -> Result<()> {
        let action = Action::Atomic(AnyAtomic::new(operation), result.cast());
        // SAFETY: the caller's promise.
        unsafe { self.router.start(on, action, notify) }
    }

    /// Moves pending operations forward, and says whether anything happened. With none pending it
    /// costs one load.
    #[inline]
    pub fn progress(&mut self) -> bool {
        !self.is_idle() && self.router.progress()
    }

    /// Whether every operation started so far is complete.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.router.is_idle()
    }

    /// The oldest completion not yet taken.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.router.reports.completions.pop_front()
    }

    /// Waits until all operations to `peer` have left this process, so that their sources are free.
    #[inline]
    pub fn flush(&mut self, peer: Peer) {
        self.router.settle(|link| link.peer() != peer || link.is_flushed());
    }

    /// Makes earlier operations take effect at each peer before later ones at the same peer.
    #[inline]
    pub fn fence(&mut self) {
        self.router.fence();
        fence(Release);
    }

    /// Waits until every earlier operation is complete, and returns the first failure since the
    /// last quiet that no [`Completion`] reports.
    #[inline]
    pub fn quiet(&mut self) -> Result<()> {
        self.quiet_but(|_| false)
    }

    /// Like [`quiet`](Self::quiet), but waits only for operations to `peer`.
    #[inline]
    pub fn quiet_peer(&mut self, peer: Peer) -> Result<()> {
        self.quiet_but(|link| link.peer() != peer)
    }

    #[inline]
    fn quiet_but(&mut self, exempt: impl Fn(&Link) -> bool) -> Result<()> {
        self.router.settle(exempt);
        // Stores to mapped memory must be visible before any later load of ours.
        fence(SeqCst);
        self.router.reports.for_quiet.take().map_or(Ok(()), Err)
    }

    /// Fails if `peer` is dead or closed. It makes a system call.
    pub fn check_peer(&mut self, peer: Peer) -> Result<()> {
        self.router.check(peer, None)
    }

    /// Waits until `ready`, which looks at memory or a counter, says so. It moves operations
    /// forward meanwhile, and spins, then yields, then sleeps for up to a millisecond at a time.
    ///
    /// It fails if `writer`, the peer that is to bring that about, is lost, or at `deadline`.
    #[inline]
    pub fn wait_until(
        &mut self,
        writer: Option<Peer>,
        deadline: impl Into<Deadline>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let (mut pause, mut deadline) = (Pause::default(), deadline.into());
        let mut announced = None;
        while !ready() {
            if self.progress() {
                pause = Pause::default();
            } else if pause.once() {
                announced
                    .get_or_insert_with(|| self.router.announce("memory or a counter", writer));
                // The writer may have done its part just before it left.
                if let Err(error) = self.worth_waiting(writer, &mut deadline)
                    && !ready()
                {
                    return Err(error);
                }
            }
        }
        fence(Acquire);
        Ok(())
    }

    #[cold]
    fn worth_waiting(&mut self, writer: Option<Peer>, deadline: &mut Deadline) -> Result<()> {
        if deadline.has_passed() {
            let writer = writer.map_or("a peer".into(), |peer| peer.to_string());
            let message = format!("the deadline passed while waiting for {writer}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        writer.map_or(Ok(()), |peer| self.router.check(peer, deadline.fix()))
    }
}
