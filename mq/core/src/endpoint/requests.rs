//! Nonblocking calls. The endpoint owns each buffer until the result is taken, so a request may be
//! dropped or forgotten at any time.

use halyard_hal::lock::RawMutex;
use halyard_hal::{
    Claim, Envelope, MatchedQueue, Outcome, Peer, RequestId, Result, Selector, SendMode, Span, Tag,
};

use super::operations::Record;
use super::{Endpoint, Inner, timed_out};
use crate::engine::{Engine, invalid};
use crate::slab::Handle;
use crate::wait::Deadline;

/// Names a nonblocking operation until its result is taken. Dropping it changes nothing: the
/// operation goes on, and [`Endpoint::wait_any`] still reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub(super) u64);

impl Request {
    /// The request as a number, which is never `u64::MAX`.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`Request::to_bits`]. Calls refuse a number that names no request.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// The result of a nonblocking operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completed {
    /// The operation.
    pub request: Request,
    /// The message.
    pub envelope: Envelope,
    /// How it ended.
    pub outcome: Outcome,
    /// The buffer that it was given, at the same length. After a raw call it is empty.
    pub buffer: Vec<u8>,
    /// The word given to a raw call, or 0.
    pub context: u64,
}

impl Completed {
    /// The bytes that were sent or received: none, if it failed, was cancelled or was raw.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let length = match self.outcome {
            Outcome::Done => self.envelope.length,
            Outcome::Truncated { received } => received,
            _ => 0,
        };
        self.buffer.get(..length).unwrap_or_default()
    }
}

impl<L: RawMutex> Endpoint<L> {
    /// Starts sending `buffer`.
    #[inline(always)]
    pub fn start_send(&self, peer: Peer, tag: impl Into<Tag>, buffer: Vec<u8>) -> Result<Request> {
        self.start_send_in(SendMode::Standard, peer, tag.into(), buffer)
    }

    /// Starts a send that completes only when a receive has matched it.
    pub fn start_send_synchronous(
        &self,
        peer: Peer,
        tag: impl Into<Tag>,
        buffer: Vec<u8>,
    ) -> Result<Request> {
        self.start_send_in(SendMode::Synchronous, peer, tag.into(), buffer)
    }

    #[inline(always)]
    fn start_send_in(
        &self,
        mode: SendMode,
        peer: Peer,
        tag: Tag,
        buffer: Vec<u8>,
    ) -> Result<Request> {
        let Inner { engine, operations, .. } = &mut *self.shared.lock();
        let span = Span::of(&buffer);
        let envelope = Envelope::new(peer, tag, span.len());
        let handle = operations.start(
            Some(buffer),
            Some(envelope),
            0,
            #[inline(always)]
            // SAFETY: the record keeps the vector untouched until the send completes.
            |context| unsafe { engine.send(peer, tag, span.into(), mode, context) },
        );
        handle.map(|handle| Request(handle.0))
    }

    /// Starts receiving up to `buffer.len()` bytes.
    #[inline(always)]
    pub fn start_receive(&self, selector: Selector, buffer: Vec<u8>) -> Result<Request> {
        self.start_filling(
            buffer,
            #[inline(always)]
            // SAFETY: the record keeps the vector untouched until the receive completes.
            |engine, span, context| unsafe { engine.receive(selector, span.into(), context) },
        )
    }

    /// Starts receiving a message that [`Endpoint::claim`] set aside.
    pub fn start_receive_claimed(&self, claim: Claim, buffer: Vec<u8>) -> Result<Request> {
        // SAFETY: the record keeps the vector untouched until the receive completes.
        self.start_filling(buffer, |engine, span, context| unsafe {
            engine.receive_claimed(claim, span.into(), context)
        })
    }

    #[inline(always)]
    fn start_filling(
        &self,
        mut buffer: Vec<u8>,
        post: impl FnOnce(&mut Engine, Span, u64) -> Result<RequestId>,
    ) -> Result<Request> {
        let Inner { engine, operations, .. } = &mut *self.shared.lock();
        let span = Span::of_mut(&mut buffer);
        let handle = operations.start(
            Some(buffer),
            None,
            0,
            #[inline(always)]
            |context| post(engine, span, context).map(Some),
        );
        handle.map(|handle| Request(handle.0))
    }

    /// Asks to cancel `request`. Its outcome says whether that came in time. A send that is already
    /// offered is cancelled by its receiver, so that needs the receiver to make progress.
    ///
    /// `false` means that the request's result has been taken already.
    pub fn cancel(&self, request: Request) -> bool {
        let Inner { engine, operations, .. } = &mut *self.shared.lock();
        let finished = operations.request_is_finished(Handle(request.0));
        if finished == Some(false) {
            operations.cancel(engine, Handle(request.0).index());
        }
        finished.is_some()
    }

    /// Makes progress once, and takes the result of `request` if it has one.
    pub fn test(&self, request: Request) -> Result<Option<Completed>> {
        self.progress();
        let mut inner = self.shared.lock();
        inner.settled(request).map(|()| inner.take(request)).transpose()
    }

    /// Waits for the result of `request`. If the deadline passes, the request stays pending.
    #[inline(always)]
    pub fn wait(&self, request: Request, deadline: impl Into<Deadline>) -> Result<Completed> {
        let mut inner = self.shared.lock();
        if inner.operations.request_is_finished(Handle(request.0)) == Some(false) {
            drop(inner);
            self.await_request(request, deadline.into())?;
            inner = self.shared.lock();
        }
        inner.take(request)
    }

    #[inline(never)]
    fn await_request(&self, request: Request, deadline: Deadline) -> Result<()> {
        let settled = self.shared.lock().settled(request);
        settled
            .or_else(|| {
                self.block(
                    deadline,
                    #[inline(always)]
                    |inner| inner.settled(request),
                )
            })
            .ok_or_else(|| timed_out("a request"))
    }

    /// Waits for any request, appends every result that is ready to `batch`, and says how many.
    /// That is 0 if the deadline passed.
    #[inline]
    pub fn wait_any(&self, batch: &mut Vec<Completed>, deadline: impl Into<Deadline>) -> usize {
        let before = batch.len();
        self.block(deadline.into(), |inner| {
            inner.operations.collect(&mut inner.engine);
            while let Some(handle) = inner.operations.oldest_finished() {
                batch.extend(inner.take(Request(handle.0)));
            }
            (batch.len() > before).then_some(())
        });
        batch.len() - before
    }

    /// Waits for any request, and takes the oldest result. `None` means that the deadline passed.
    #[inline]
    pub fn wait_next(&self, deadline: impl Into<Deadline>) -> Option<Completed> {
        self.take_next().or_else(|| self.block(deadline.into(), Inner::take_oldest))
    }

    /// Takes the oldest result that is ready, and makes no progress.
    #[inline]
    pub fn take_next(&self) -> Option<Completed> {
        self.shared.lock().take_oldest()
    }
}

impl<L: RawMutex> Inner<L> {
    /// `None` while `request` is pending.
    #[inline(always)]
    fn settled(&mut self, request: Request) -> Option<()> {
        self.operations.collect(&mut self.engine);
        self.operations.request_is_finished(Handle(request.0)).unwrap_or(true).then_some(())
    }

    #[inline(always)]
    fn take_oldest(&mut self) -> Option<Completed> {
        self.operations.collect(&mut self.engine);
        self.take(Request(self.operations.oldest_finished()?.0)).ok()
    }

    /// The result of a request that is not pending.
    #[inline(always)]
    fn take(&mut self, request: Request) -> Result<Completed> {
        let handle = Handle(request.0);
        if self.operations.request_is_finished(handle) != Some(true) {
            return Err(invalid("there is no such request, or its result has been taken already"));
        }
        let Record { buffer, envelope, outcome, context, .. } =
            self.operations.take(handle.index());
        Ok(Completed {
            request,
            envelope,
            outcome: outcome.unwrap_or(Outcome::Done),
            buffer: buffer.unwrap_or_default(),
            context,
        })
    }
}
