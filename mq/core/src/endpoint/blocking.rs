//! Calls that borrow their buffers, and so never return or unwind while the engine holds one.

use std::io::{IoSlice, IoSliceMut};

use halyard_hal::lock::RawMutex;
use halyard_hal::{
    Buffer, Envelope, MatchedQueue, Outcome, Peer, Result, Selector, SendMode, Span, Tag,
};

use super::operations::Record;
use super::{Endpoint, Inner, timed_out};
use crate::slab::Handle;
use crate::wait::Deadline;

impl<L: RawMutex> Endpoint<L> {
    /// Sends `bytes`, and returns when they may be reused. For a long message that is when the
    /// peer has received it; use [`Endpoint::start_send`] to put a deadline on that.
    #[inline]
    pub fn send(&self, peer: Peer, tag: impl Into<Tag>, bytes: &[u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed for the whole call.
        unsafe { self.send_raw(peer, tag.into(), Span::of(bytes).into(), SendMode::Standard) }
    }

    /// Sends `bytes`, and returns when a receive has matched them.
    pub fn send_synchronous(&self, peer: Peer, tag: impl Into<Tag>, bytes: &[u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed for the whole call.
        unsafe { self.send_raw(peer, tag.into(), Span::of(bytes).into(), SendMode::Synchronous) }
    }

    /// Sends the parts as one message.
    pub fn send_vectored(
        &self,
        peer: Peer,
        tag: impl Into<Tag>,
        parts: &[IoSlice<'_>],
    ) -> Result<()> {
        let spans: Vec<_> = parts.iter().map(|part| Span::of(part)).collect();
        // SAFETY: the parts are borrowed for the whole call.
        unsafe { self.send_raw(peer, tag.into(), Buffer::vector(&spans), SendMode::Standard) }
    }

    /// Sends up to 4 KiB without waiting, or returns `false` if the way is full or not yet
    /// connected. Then make progress and try again.
    #[inline]
    pub fn inject(&self, peer: Peer, tag: impl Into<Tag>, bytes: &[u8]) -> Result<bool> {
        // SAFETY: the bytes are borrowed for the whole call.
        unsafe { self.inject_raw(peer, tag.into(), Span::of(bytes)) }
    }

    /// [`Endpoint::inject`] from any span.
    ///
    /// # Safety
    /// The span is readable during the call.
    #[inline(always)]
    pub unsafe fn inject_raw(&self, peer: Peer, tag: Tag, span: Span) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.shared.lock().engine.inject(peer, tag, span) }
    }

    /// Receives a message into `bytes`. If its length is greater than theirs, it was truncated.
    ///
    /// The deadline bounds the wait for a match. A message that has matched is received whole.
    #[inline]
    pub fn receive(
        &self,
        selector: Selector,
        bytes: &mut [u8],
        deadline: impl Into<Deadline>,
    ) -> Result<Envelope> {
        // SAFETY: the bytes are borrowed for the whole call.
        unsafe { self.receive_raw(selector, Span::of_mut(bytes).into(), deadline.into()) }
    }

    /// Like [`Endpoint::receive`], filling the parts in turn.
    pub fn receive_vectored(
        &self,
        selector: Selector,
        parts: &mut [IoSliceMut<'_>],
        deadline: impl Into<Deadline>,
    ) -> Result<Envelope> {
        let spans: Vec<_> = parts.iter_mut().map(|part| Span::of_mut(part)).collect();
        // SAFETY: the parts are borrowed for the whole call.
        unsafe { self.receive_raw(selector, Buffer::vector(&spans), deadline.into()) }
    }

    /// Sends any buffer in any mode, and returns when the send is complete.
    ///
    /// # Safety
    /// The buffer is readable until this returns or unwinds.
    #[inline(always)]
    pub unsafe fn send_raw(
        &self,
        peer: Peer,
        tag: Tag,
        buffer: Buffer,
        mode: SendMode,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let (&Buffer::Span(span), SendMode::Standard) = (&buffer, mode) else {
                return self.send_in_turn(peer, tag, buffer, mode);
            };
            if self.shared.lock().engine.send_at_once(peer, tag, span) {
                return Ok(());
            }
            self.send_in_turn(peer, tag, span.into(), mode)
        }
    }

    /// # Safety
    /// As for [`Endpoint::send_raw`].
    unsafe fn send_in_turn(
        &self,
        peer: Peer,
        tag: Tag,
        buffer: Buffer,
        mode: SendMode,
    ) -> Result<()> {
        let envelope = Envelope::new(peer, tag, buffer.len());
        let handle = {
            let Inner { engine, operations, .. } = &mut *self.shared.lock();
            // SAFETY: the caller's promise, and the loan below lasts until completion.
            let post = |context| unsafe { engine.send(peer, tag, buffer, mode, context) };
            operations.start(None, Some(envelope), 0, post)?
        };
        Loan { endpoint: self, handle }.settle(Deadline::NEVER).map(drop)
    }

    /// [`Endpoint::receive`] into any buffer.
    ///
    /// # Safety
    /// The buffer is writable until this returns or unwinds.
    #[inline(always)]
    pub unsafe fn receive_raw(
        &self,
        selector: Selector,
        buffer: Buffer,
        deadline: Deadline,
    ) -> Result<Envelope> {
        let handle = {
            let Inner { engine, operations, .. } = &mut *self.shared.lock();
            operations.start(
                None,
                None,
                0,
                #[inline(always)]
                |context| {
                    // SAFETY: the caller's promise, and the loan below lasts until completion.
                    unsafe { engine.receive(selector, buffer, context) }.map(Some)
                },
            )?
        };
        Loan { endpoint: self, handle }.settle(deadline)
    }
}

/// A pending operation on a borrowed buffer. If a handler panics, dropping this ends it first.
struct Loan<'a, L: RawMutex> {
    endpoint: &'a Endpoint<L>,
    handle: Handle,
}

impl<L: RawMutex> Loan<'_, L> {
    #[inline(always)]
    fn settle(self, deadline: Deadline) -> Result<Envelope> {
        let pending = self.look(&mut self.endpoint.shared.lock()).is_none();
        if pending
            && self
                .endpoint
                .block(
                    deadline,
                    #[inline(always)]
                    |inner| self.look(inner),
                )
                .is_none()
        {
            self.recall();
        }
        let Record { envelope, outcome, .. } =
            self.endpoint.shared.lock().operations.take(self.handle.index());
        std::mem::forget(self);
        match outcome {
            Some(Outcome::Failed(error)) => Err(error),
            Some(Outcome::Cancelled) => Err(timed_out("a message")),
            _ => Ok(envelope),
        }
    }

    /// `None` while the operation is pending.
    #[inline(always)]
    fn look(&self, inner: &mut Inner<L>) -> Option<()> {
        inner.operations.collect(&mut inner.engine);
        inner.operations.is_finished(self.handle.index()).then_some(())
    }

    /// Cancels the operation, and waits for its end with no handler running.
    #[cold]
    fn recall(&self) {
        let shared = &self.endpoint.shared;
        {
            let Inner { engine, operations, .. } = &mut *shared.lock();
            operations.cancel(engine, self.handle.index());
        }
        shared.wait(Deadline::NEVER, |inner| self.look(inner));
    }
}

impl<L: RawMutex> Drop for Loan<'_, L> {
    fn drop(&mut self) {
        self.recall();
        self.endpoint.shared.lock().operations.take(self.handle.index());
    }
}
