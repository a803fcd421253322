//! A receive's life, and that of the messages which arrive before theirs.

use halyard_hal::{
    Buffer, Claim, Envelope, Error, MemoryKind, Outcome, Packer, Payload, Peer, Result, Selector,
    Span,
};

use super::gpu::Gpu;
use super::link::Assembling;
use super::rendezvous::Transfer;
use super::wire::Offer;
use super::{Engine, State, invalid};
use crate::matcher::{Key, Pattern};
use crate::slab::Handle;

/// An unexpected payload of up to this many bytes is kept in its header.
pub const KEPT_INLINE: usize = 32;

/// A receive that no message has matched. The matcher holds its pattern.
pub struct Waiting {
    pub buffer: Buffer,
    pub context: u64,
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

impl Engine {
    #[inline(always)]
    pub(super) fn post_receive(
        &mut self,
        selector: Selector,
        span: Span,
        context: u64,
    ) -> Result<Handle> {
        let Some(index) = self.state.take_message(selector)? else {
            return Ok(self.state.await_message(selector, || span.into(), context));
        };
        if !self.state.receive_inline(index, span, context) {
            self.receive_kept(index, span.into(), context);
        }
        Ok(Handle::STALE)
    }

    #[inline(never)]
    pub(super) fn post_packed_receive(
        &mut self,
        selector: Selector,
        packer: Box<dyn Packer>,
        context: u64,
    ) -> Result<Handle> {
        self.post_any_receive(selector, Buffer::Packed(packer), context)
    }

    /// The span comes field by field, so that a caller which seldom comes here can keep it in registers.
    #[cold]
    pub(super) fn post_unsettled_receive(
        &mut self,
        selector: Selector,
        (address, length): (*const u8, usize),
        kind: MemoryKind,
        context: u64,
    ) -> Result<Handle> {
        self.post_any_receive(selector, Span::new(address, length).with_kind(kind).into(), context)
    }

    fn post_any_receive(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        context: u64,
    ) -> Result<Handle> {
        let buffer = self.state.gpu.settle(buffer)?;
        let Some(index) = self.state.take_message(selector)? else {
            return Ok(self.state.await_message(selector, || buffer, context));
        };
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
    /// Takes the oldest waiting message that fits out of the matcher.
    #[inline(always)]
    fn take_message(&mut self, selector: Selector) -> Result<Option<u32>> {
        let Some(index) = self.find_message(selector)? else { return Ok(None) };
        self.unexpected.remove(index);
        Ok(Some(index))
    }

    #[inline(always)]
    fn await_message(
        &mut self,
        selector: Selector,
        buffer: impl FnOnce() -> Buffer,
        context: u64,
    ) -> Handle {
        let handle = self.waiting.insert_with(|| Waiting { buffer: buffer(), context });
        self.posted.push(handle.index(), Pattern::new(selector));
        handle
    }

    /// The short way of [`Engine::receive_kept`], if the message is kept in its header.
    #[inline(always)]
    fn receive_inline(&mut self, index: u32, span: Span, context: u64) -> bool {
        let Body::Inline { length, bytes } = &self.messages[index].body else { return false };
        let payload = Payload::from(&bytes[..]).take(usize::from(*length));
        // SAFETY: the poster keeps the span writable.
        unsafe { payload.copy_to_span(span) };
        let key = self.unexpected.key(index);
        let envelope = Envelope::new(key.source(), key.tag(), payload.len());
        self.messages.forget(index);
        self.check_relief();
        self.complete_receive(context, envelope, span.len());
        true
    }

    /// The oldest waiting message that fits. If there is none, sees to it that one can come.
    #[inline(always)]
    pub(super) fn find_message(&mut self, selector: Selector) -> Result<Option<u32>> {
        let source = selector.source;
        if let Some(index) = self.unexpected.find(Pattern::new(selector)) {
            return Ok(Some(index));
        }
        // Without a connection, we would not hear of the source's death.
        if let Some(source) = source
            && self.links.get(source).is_none_or(|link| link.route.is_none())
        {
            self.await_source(source)?;
        }
        self.excuse_senders_for(source);
        Ok(None)
    }

    #[cold]
    fn await_source(&mut self, source: Peer) -> Result<()> {
        self.dial(source)?.lost.clone().map_or(Ok(()), Err)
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

    /// Makes a waiting receive, which the matcher has given up, one that has matched.
    pub(super) fn begin_receive(&mut self, waiting: u32, envelope: Envelope) -> u32 {
        let Waiting { buffer, context } = self.waiting.remove(waiting);
        let (stage, number) = (Stage::Eager { envelope, arrived: 0 }, self.books.ages.number());
        self.receives.insert(Receive { buffer, context, stage, number }).index()
    }

    pub(super) fn cancel_receive(&mut self, handle: Handle) {
        if self.waiting.get(handle).is_some() {
            self.stop_waiting(handle.index(), Outcome::Cancelled);
        }
    }

    fn stop_waiting(&mut self, index: u32, outcome: Outcome) {
        let pattern = self.posted.pattern(index);
        self.posted.remove(index);
        let context = self.waiting.remove(index).context;
        self.complete(context, Envelope::new(pattern.source(), pattern.tag(), 0), outcome);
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
        for index in self.waiting.find_all(|_| true) {
            if self.posted.pattern(index).source() == peer {
                self.stop_waiting(index, Outcome::Failed(error.clone()));
            }
        }
    }

    /// Stops matching, and stops reading senders' memory. Frames under way may still fill buffers.
    pub(super) fn abandon_all_receives(&mut self) {
        for index in self.waiting.find_all(|_| true) {
            self.stop_waiting(index, Outcome::Cancelled);
        }
        self.transfers.stop_reading();
    }

    /// Whether a waiting receive accepts messages from `peer`.
    pub(super) fn awaits(&self, peer: Peer) -> bool {
        let mut waiting = self.waiting.find_all(|_| true).into_iter();
        waiting.any(|index| self.posted.pattern(index).accepts_source(peer))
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
