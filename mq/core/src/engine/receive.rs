//! A receive's life, and that of the messages which arrive before theirs.

use halyard_cuda::may_be_on_gpu;
use halyard_hal::{
    Buffer, Claim, Envelope, Error, MemoryKind, Outcome, Payload, Peer, RequestId, Result,
    Selector, Span, cpu,
};

use super::gpu::{Gpu, on_gpu};
use super::link::Assembling;
use super::rendezvous::Transfer;
use super::wire::Offer;
use super::{Engine, State, invalid};
use crate::matcher::{Entry, Key, Pattern};
use crate::slab::Handle;

/// An unexpected payload of up to this many bytes is kept in its header.
pub const KEPT_INLINE: usize = 32;

/// A receive that no message has matched. The matcher holds its pattern.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub target: Target,
    pub context: u64,
}

#[derive(Clone, Copy)]
pub enum Target {
    Host(Span),
    /// Any other buffer, by its index in [`State::parked`].
    Parked(u32),
}

impl Default for Waiting {
    fn default() -> Self {
        Self { target: Target::Host(Span::of(&[])), context: 0 }
    }
}

/// What [`Engine::receive_at_once`] made of a receive.
#[doc(hidden)]
pub enum Started {
    /// A completion will follow, perhaps at once.
    Pending(RequestId),
    /// It has the whole of this message, and no completion will follow.
    Received(Envelope),
}

/// A receive that has matched, and lacks part of its message.
pub struct Receive {
    pub buffer: Buffer,
    pub context: u64,
    pub stage: Stage,
    /// Its place in the order in which operations began to move.
    pub number: u64,
}

pub enum Stage {
    /// Matched by an eager message, of which `arrived` bytes have come.
    Eager { envelope: Envelope, arrived: usize },
    /// Matched by an offer.
    Rendezvous(Transfer),
}

/// A message that no receive has matched. The matcher holds its tag and source.
pub struct Message {
    pub body: Body,
    pub claimed: bool,
}

pub enum Body {
    Inline {
        length: u8,
        bytes: [u8; KEPT_INLINE],
    },
    /// `bytes` grows to `length` as frames come.
    Eager {
        length: usize,
        bytes: Vec<u8>,
    },
    Offer(Offer),
}

/// Writes the bytes that follow the first `offset` of a message, dropping what does not fit.
///
/// # Safety
/// The buffer is writable, and has had exactly the earlier bytes.
#[inline(always)]
pub unsafe fn fill(gpu: &mut Gpu, buffer: &mut Buffer, offset: usize, payload: Payload<'_>) {
    match buffer {
        Buffer::Span(span) if span.kind() == MemoryKind::Cuda => {
            // SAFETY: the caller's promise, and the receive's end waits for the copy.
            unsafe { gpu.mover.land(span.part(offset, usize::MAX), payload) }
        }
        Buffer::Span(span) => {
            let rest = span.part(offset, usize::MAX);
            // A backend may have received the bytes into place.
            if rest.address().cast_const() != payload.address() {
                // SAFETY: the caller's promise.
                unsafe { payload.copy_to_span(rest) };
            }
        }
        Buffer::Packed(packer) => {
            let fitting = payload.take(packer.length().saturating_sub(offset));
            if !fitting.is_empty() {
                packer.unpack(fitting);
            }
        }
    }
}

/// [`fill`], by streaming stores where it can.
///
/// # Safety
/// As for that.
pub unsafe fn fill_past_caches(
    gpu: &mut Gpu,
    buffer: &mut Buffer,
    offset: usize,
    payload: Payload<'_>,
) {
    let rest = match &*buffer {
        Buffer::Span(span) if on_gpu(buffer).is_none() => Some(span.part(offset, payload.len())),
        _ => None,
    };
    // SAFETY: the caller's promise.
    unsafe {
        match rest.filter(|rest| rest.address().cast_const() != payload.address()) {
            Some(rest) => cpu::copy_streaming(payload.address(), rest.address(), rest.len()),
            None => fill(gpu, buffer, offset, payload),
        }
    }
}

impl Engine {
    /// The part of [`Engine::receive_at_once`] that calls nothing: with no message kept, and so no
    /// sender held, it appends the receive to a list that has room.
    ///
    /// # Safety
    /// As for that method.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn append_receive(
        &mut self,
        selector: Selector,
        span: Span,
        context: u64,
    ) -> Option<RequestId> {
        let state = &mut self.state;
        if may_be_on_gpu(span) || state.messages.len() > 0 || !state.can_hear_from(selector.source)
        {
            return None;
        }
        let waiting = Waiting { target: Target::Host(span), context };
        state.posted.append(Pattern::new(selector), waiting).map(|handle| RequestId(handle.0))
    }

    /// Starts a receive into host memory, unless its source must be dialled or a held sender let go.
    /// After `None` nothing has happened, and
    /// [`MatchedQueue::receive`](halyard_hal::MatchedQueue::receive) does whatever else it takes.
    ///
    /// # Safety
    /// As for that method.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn receive_at_once(
        &mut self,
        selector: Selector,
        span: Span,
        context: u64,
    ) -> Option<Started> {
        let (state, pattern) = (&mut self.state, Pattern::new(selector));
        if may_be_on_gpu(span) {
            return None;
        }
        if let Some(index) = state.unexpected.find(pattern) {
            if let Some(envelope) = state.receive_inline(index, span) {
                return Some(Started::Received(envelope));
            }
            state.unexpected.remove(index);
            self.receive_kept(index, span.into(), context);
            return Some(Started::Pending(RequestId(Handle::STALE.0)));
        }
        if !state.can_hear_from(selector.source) || state.flow.is_over_headers() {
            return None;
        }
        let target = Target::Host(span);
        Some(Started::Pending(RequestId(state.posted.push(pattern, Waiting { target, context }).0)))
    }

    #[inline(never)]
    pub(super) fn receive_in_full(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        context: u64,
    ) -> Result<Handle> {
        let (buffer, state) = (self.state.gpu.settle(buffer)?, &mut self.state);
        let Some(index) = state.find_message(selector)? else {
            let target = match buffer {
                Buffer::Span(span) if on_gpu(&buffer).is_none() => Target::Host(span),
                _ => Target::Parked(state.parked.insert(buffer).index()),
            };
            return Ok(state.posted.push(Pattern::new(selector), Waiting { target, context }));
        };
        state.unexpected.remove(index);
        self.receive_kept(index, buffer, context);
        Ok(Handle::STALE)
    }

    /// Receives a message that has been taken out of the matcher.
    #[inline(never)]
    pub(super) fn receive_kept(&mut self, index: u32, mut buffer: Buffer, context: u64) {
        let state = &mut self.state;
        let envelope = state.envelope(index);
        let body = state.remove_message(index);
        let bytes = match &body {
            Body::Inline { length, bytes } => &bytes[..usize::from(*length)],
            Body::Eager { bytes, .. } => bytes,
            Body::Offer(_) => &[],
        };
        // SAFETY: the poster keeps the buffer writable, and these are its first bytes.
        unsafe { fill(&mut state.gpu, &mut buffer, 0, bytes.into()) };
        let arrived = bytes.len();
        if arrived == envelope.length && !matches!(body, Body::Offer(_)) {
            state.end_receive(context, envelope, buffer, Ok(()));
        } else if let Some(error) = state.links.of(envelope.peer).lost.clone() {
            state.end_receive(context, envelope, buffer, Err(error));
        } else {
            let stage = Stage::Eager { envelope, arrived };
            let number = state.books.ages.number();
            let handle = state.receives.insert(Receive { buffer, context, stage, number });
            if let Body::Offer(offer) = body {
                state.accept_offer(handle.index(), envelope, offer);
                // Now, so that the sender can copy while our caller does something else.
                self.transmit(envelope.peer);
            } else {
                state.links.of(envelope.peer).assembling = Assembling::Receive(handle.index());
            }
        }
        if let Body::Eager { bytes, .. } = body {
            self.state.pool.give(bytes);
        }
    }
}

impl State {
    /// Receives a message that the matcher still holds, if it is kept in its header and fits.
    #[inline(always)]
    fn receive_inline(&mut self, index: u32, span: Span) -> Option<Envelope> {
        let Body::Inline { length, bytes } = &self.messages[index].body else { return None };
        let payload = Payload::from(&bytes[..]).take(usize::from(*length));
        if payload.len() > span.len() {
            return None;
        }
        // SAFETY: the poster keeps the span writable.
        unsafe { payload.copy_to_span(span) };
        let key = self.unexpected.key(index);
        let envelope = Envelope::new(key.source(), key.tag(), payload.len());
        self.unexpected.remove(index);
        self.messages.forget(index);
        self.check_relief();
        Some(envelope)
    }

    /// Whether `source` is anyone, or has the connection by which we would hear of its death.
    #[inline(always)]
    fn can_hear_from(&mut self, source: Option<Peer>) -> bool {
        source.is_none_or(|source| self.links.get(source).is_some_and(|it| it.route.is_some()))
    }

    /// The oldest waiting message that fits. If there is none, sees to it that one can come.
    #[inline(always)]
    pub(super) fn find_message(&mut self, selector: Selector) -> Result<Option<u32>> {
        let source = selector.source;
        if let Some(index) = self.unexpected.find(Pattern::new(selector)) {
            return Ok(Some(index));
        }
        if let Some(source) = source.filter(|_| !self.can_hear_from(source)) {
            self.dial_to_hear(source)?;
        }
        self.excuse_senders_for(source);
        Ok(None)
    }

    #[inline]
    pub(super) fn envelope(&self, message: u32) -> Envelope {
        let key = self.unexpected.key(message);
        let length = match self.messages[message].body {
            Body::Inline { length, .. } => length.into(),
            Body::Eager { length, .. } | Body::Offer(Offer { length, .. }) => length,
        };
        Envelope::new(key.source(), key.tag(), length)
    }

    pub(super) fn claim(&mut self, message: u32) -> (Claim, Envelope) {
        self.unexpected.remove(message);
        self.messages[message].claimed = true;
        (Claim(self.messages.handle(message).0), self.envelope(message))
    }

    pub(super) fn claimed(&mut self, claim: Handle) -> Result<u32> {
        let live = self.messages.get(claim).is_some_and(|message| message.claimed);
        let stale = "the claimed message was received already, or its sender was removed";
        live.then_some(claim.index()).ok_or_else(|| invalid(stale))
    }

    /// Keeps a message until a receive wants it.
    #[inline]
    pub(super) fn keep(&mut self, key: Key, body: Body) -> u32 {
        if let Body::Eager { bytes, .. } = &body {
            self.flow.kept_bytes += bytes.capacity();
        }
        let index = self.messages.insert(Message { body, claimed: false }).index();
        self.unexpected.push(index, key);
        self.counters.unexpected += 1;
        self.check_budgets(key.source());
        index
    }

    /// Frees a message that has been taken out of the matcher.
    #[inline]
    pub(super) fn remove_message(&mut self, index: u32) -> Body {
        let body = self.messages.remove(index).body;
        if let Body::Eager { bytes, .. } = &body {
            self.flow.kept_bytes -= bytes.capacity();
        }
        self.check_relief();
        body
    }

    pub(super) fn discard_messages_from(&mut self, peer: Peer) {
        for index in self.messages.find_all(|_| true) {
            if self.unexpected.key(index).source() == peer {
                if !self.messages[index].claimed {
                    self.unexpected.remove(index);
                }
                self.remove_message(index);
            }
        }
    }

    #[inline(always)]
    pub(super) fn complete_receive(&mut self, context: u64, envelope: Envelope, capacity: usize) {
        if envelope.length > capacity {
            self.complete(context, envelope, Outcome::Truncated { received: capacity });
        } else {
            self.complete(context, envelope, Outcome::Done);
        }
    }

    /// The buffer of a receive that has left the matcher.
    pub(super) fn unpark(&mut self, target: Target) -> Buffer {
        match target {
            Target::Host(span) => span.into(),
            Target::Parked(index) => self.parked.remove(index),
        }
    }

    /// Makes a waiting receive, which has left the matcher, one that has matched.
    pub(super) fn begin_receive(&mut self, waiting: Waiting, envelope: Envelope) -> u32 {
        let (buffer, context) = (self.unpark(waiting.target), waiting.context);
        let (stage, number) = (Stage::Eager { envelope, arrived: 0 }, self.books.ages.number());
        self.receives.insert(Receive { buffer, context, stage, number }).index()
    }

    /// Ends a receive, if it is still waiting.
    pub(super) fn stop_waiting(&mut self, handle: Handle, outcome: Outcome) {
        if let Some(Entry { pattern, value, .. }) = self.posted.remove(handle) {
            self.unpark(value.target);
            self.complete(
                value.context,
                Envelope::new(pattern.source(), pattern.tag(), 0),
                outcome,
            );
        }
    }

    fn stop_all_waiting(&mut self, chosen: impl Fn(Pattern) -> bool, outcome: &Outcome) {
        let waiting = self.posted.iter().filter(|(_, entry)| chosen(entry.pattern));
        for handle in Vec::from_iter(waiting.map(|(handle, _)| handle)) {
            self.stop_waiting(handle, outcome.clone());
        }
    }

    /// Fails every receive that only `peer` could finish.
    pub(super) fn fail_receives(&mut self, peer: Peer, error: &Error) {
        for index in self.receives.find_all(|receive| receive.envelope().peer == peer) {
            let receive = self.receives.remove(index);
            self.end_receive(
                receive.context,
                receive.envelope(),
                receive.buffer,
                Err(error.clone()),
            );
        }
        self.stop_all_waiting(|it| it.source() == peer, &Outcome::Failed(error.clone()));
    }

    /// Stops matching, and stops reading senders' memory. Frames under way may still fill buffers.
    pub(super) fn abandon_all_receives(&mut self) {
        self.stop_all_waiting(|_| true, &Outcome::Cancelled);
        self.transfers.stop_reading();
    }

    /// Whether a waiting receive accepts messages from `peer`.
    pub(super) fn awaits(&self, peer: Peer) -> bool {
        self.posted.iter().any(|(_, entry)| entry.pattern.accepts_source(peer))
    }
}

impl Receive {
    pub fn envelope(&self) -> Envelope {
        match &self.stage {
            Stage::Eager { envelope, .. } | Stage::Rendezvous(Transfer { envelope, .. }) => {
                *envelope
            }
        }
    }
}
