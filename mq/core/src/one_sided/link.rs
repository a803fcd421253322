//! The initiator's end of a channel: served operations to one peer, pipelined and in order, and
//! beside them those that the NIC is carrying.
//!
//! It reads replies whenever it waits to write, and the service thread at the other end waits for
//! nothing else, so two endpoints that flood each other cannot deadlock.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_hal::{Descriptor, Error, MemoryKind, Payload, Peer, Span};
use zerocopy::IntoBytes;

use super::action::Action;
use super::flights::Flights;
use super::gpu::Gpu;
use super::key::{Access, Refusal};
use super::notify::{Audience, Reports};
use super::stream::Stream;
use super::tally::Tally;
use super::wire::{CHUNK, Reply, Request};
use super::{Context, Counter, Notify, Path};

/// The target stops reading once a chunk of replies waits for us to read. Gets of this many bytes
/// stay below that, together with the bare replies to all else that may be pending.
const HARMLESS_GETS: usize = CHUNK / 4;

/// An action and its place.
pub(super) type Step = (Access, Action);

/// An operation on its way. It is a chain of requests: the chunks of its step, then its signal.
#[derive(Debug)]
pub(super) struct Operation {
    pub step: Step,
    pub signal: Option<Step>,
    /// Sent in place of the step, a get that takes the answer.
    question: Option<Request>,
    /// The source of a short put that is needed after its call has returned.
    pub kept: Option<Vec<u8>>,
    audience: Audience,
    counter: Option<Counter>,
    sent: usize,
    answered: usize,
    failure: Option<Error>,
}

impl Operation {
    pub fn new(step: Step, signal: Option<Step>, notify: Notify<'_>) -> Self {
        let (audience, counter) = (notify.audience, notify.counter.cloned());
        let (question, kept, failure) = (None, None, None);
        Self { step, signal, question, kept, audience, counter, sent: 0, answered: 0, failure }
    }

    /// A question of this kind about the region of `key`, for a caller who waits.
    pub fn question(kind: u8, key: u64, answer: Span) -> Self {
        let access = Access { key, address: 0, length: 0, needs: super::Rights::empty() };
        let asking = Self::new((access, Action::Get(answer)), None, Notify::CALLER);
        Self { question: Some(Request::question(kind, key)), ..asking }
    }

    pub fn count_served(&self, tally: &Tally) {
        for (_, action) in [self.step].into_iter().chain(self.signal) {
            tally.count(Path::Served, action.length());
        }
    }

    fn is_awaited(&self) -> bool {
        matches!(self.audience, Audience::Caller)
    }

    pub fn has_atomic(&self) -> bool {
        self.signal.is_some() || matches!(self.step.1, Action::Atomic(..))
    }

    /// Copies the source of a put into `room`, and gives the copy.
    ///
    /// # Safety
    /// The source is readable.
    pub unsafe fn keep_source(&mut self, mut room: Vec<u8>) -> Span {
        room.clear();
        if let Action::Put(source) = self.step.1 {
            // SAFETY: the caller's promise.
            unsafe { Payload::new(source.address(), source.len()) }.append_to(&mut room);
        }
        Span::of(self.kept.insert(room))
    }

    /// The bytes that its replies bring.
    fn fetches(&self) -> usize {
        if let Action::Get(into) = self.step.1 { into.len() } else { 0 }
    }

    fn chunks(&self) -> usize {
        self.step.1.length().div_ceil(CHUNK).max(1)
    }

    fn requests(&self) -> usize {
        self.chunks() + usize::from(self.signal.is_some())
    }

    /// The step of request `index`, and the offset of its chunk.
    fn part(&self, index: usize) -> (Step, usize) {
        match self.signal {
            Some(signal) if index == self.chunks() => (signal, 0),
            _ => (self.step, index * CHUNK),
        }
    }

    pub fn finish(self, peer: Peer, reports: &mut Reports) {
        let notify = Notify { audience: self.audience, counter: self.counter.as_ref() };
        reports.finish(notify, peer, self.failure.map_or(Ok(()), Err));
    }
}

#[derive(Debug)]
pub(super) struct Link {
    peer: Peer,
    local: bool,
    stream: Stream,
    gpu: Arc<Gpu>,
    pending: VecDeque<Operation>,
    /// How many of `pending`, from the front, have handed all their requests to the stream.
    sent: usize,
    /// Whether a blocking call waits for one of `pending`. That need not be the last, since what
    /// the NIC hands back is queued behind it.
    awaited: bool,
    /// The bytes that `pending` fetches.
    fetching: usize,
    pub flights: Flights,
    /// Whether a fence has come since it was last idle, so that neither path may pass the other.
    pub fenced: bool,
}

impl Link {
    pub fn new(peer: Peer, socket: Arc<Descriptor>, local: bool, gpu: Arc<Gpu>) -> Self {
        Self {
            peer,
            local,
            stream: Stream::new(socket, local),
            gpu,
            pending: VecDeque::new(),
            sent: 0,
            awaited: false,
            fetching: 0,
            flights: Flights::default(),
            fenced: false,
        }
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// Whether nothing can reach the peer but through this link.
    pub fn is_only_path(&self) -> bool {
        !self.local
    }

    pub fn pending(&self) -> usize {
        self.pending.len() + self.flights.len()
    }

    /// Whether any operation is being served, or is to be.
    pub fn has_served(&self) -> bool {
        !self.pending.is_empty() || self.flights.has_signals_to_serve()
    }

    pub fn is_fenced(&self) -> bool {
        self.fenced && self.pending() > 0
    }

    /// Whether all its operations will take effect with no further call.
    pub fn is_flushed(&self) -> bool {
        self.is_sent() && self.fetching <= HARMLESS_GETS && self.flights.is_flushed()
    }

    fn is_sent(&self) -> bool {
        self.sent == self.pending.len() && self.stream.is_flushed()
    }

    /// Whether a blocking call is waiting for one of its operations.
    pub fn is_awaited(&self) -> bool {
        self.awaited || self.flights.last().is_some_and(Operation::is_awaited)
    }

    pub fn is_hung_up(&self) -> bool {
        self.stream.socket.hung_up()
    }

    /// The descriptor that came with the last answer.
    pub fn take_passed(&mut self) -> Option<Descriptor> {
        self.stream.passed.take()
    }

    /// What to sleep on until it can move.
    pub fn interest(&self) -> libc::pollfd {
        let events = libc::POLLIN | if self.is_sent() { 0 } else { libc::POLLOUT };
        libc::pollfd { fd: self.stream.socket.as_raw_fd(), events, revents: 0 }
    }

    /// Queues `operation`, and sends what it can. After an error, [`Link::fail`] reports it.
    ///
    /// # Safety
    /// Its local memory is valid as the [`Context`] call that made it demands.
    pub unsafe fn start(&mut self, operation: Operation) -> io::Result<()> {
        self.queue(operation);
        self.send()?;
        if let Some(waiting) = self.pending.range_mut(self.sent..).next_back()
            && let Action::Put(source) = waiting.step.1
            && source.len() <= Context::INJECT_LIMIT
        {
            // SAFETY: the source is readable during this call.
            unsafe { waiting.keep_source(Vec::new()) };
        }
        Ok(())
    }

    /// Queues operations that come from the flights. They leave with the next advance.
    pub fn serve_instead(
        &mut self,
        operations: impl IntoIterator<Item = Operation>,
        tally: &Tally,
    ) {
        for operation in operations {
            operation.count_served(tally);
            self.queue(operation);
        }
    }

    fn queue(&mut self, operation: Operation) {
        self.awaited |= operation.is_awaited();
        self.fetching += operation.fetches();
        self.pending.push_back(operation);
    }

    /// Takes replies and sends requests, and says whether anything happened.
    pub fn advance(&mut self, reports: &mut Reports) -> io::Result<bool> {
        if self.pending.is_empty() {
            return Ok(false);
        }
        let received = self.stream.receive()?;
        self.take_replies(reports)?;
        Ok(self.send()? | received)
    }

    /// Ends every pending operation with `error`.
    pub fn fail(mut self, error: &Error, reports: &mut Reports) {
        // What the peer finished before it left did happen.
        while self.stream.receive().unwrap_or(false) {
            let Ok(()) = self.take_replies(reports) else { break };
        }
        for mut operation in self.pending.into_iter().chain(self.flights.give_up()) {
            operation.failure.get_or_insert_with(|| error.clone());
            operation.finish(self.peer, reports);
        }
    }

    fn send(&mut self) -> io::Result<bool> {
        let mut moved = self.stream.is_congested() && self.stream.flush()?;
        while !self.stream.is_congested()
            && let Some(operation) = self.pending.get_mut(self.sent)
        {
            let ((access, action), offset) = operation.part(operation.sent);
            let chunk = || Request::chunk(access, &action, offset, operation.sent > 0);
            let request = operation.question.unwrap_or_else(chunk);
            let payload = match action {
                Action::Put(lent) => operation.kept.as_deref().map_or(lent, Span::of),
                _ => Span::of(&[]),
            };
            let (mut payload, mut copy) = (payload.part(offset, CHUNK), Vec::new());
            // SAFETY: the source was kept, or `start`'s caller still lends it.
            unsafe {
                if payload.kind() == MemoryKind::Cuda {
                    copy.resize(payload.len(), 0);
                    // Part of the put may be out, so the link cannot go on after a failure.
                    self.gpu.copy(Span::of_mut(&mut copy), payload).map_err(io::Error::other)?;
                    payload = Span::of(&copy);
                }
                self.stream.push(request.as_bytes(), payload)?;
            }
            operation.sent += 1;
            self.sent += usize::from(operation.sent == operation.requests());
            moved = true;
        }
        Ok(self.stream.flush()? | moved)
    }

    fn take_replies(&mut self, reports: &mut Reports) -> io::Result<()> {
        let nonsense = || io::Error::from(io::ErrorKind::InvalidData);
        while let Some(reply) = self.stream.peek::<Reply>() {
            let asked = self.pending.front_mut().filter(|it| it.answered < it.sent);
            let operation = asked.ok_or_else(nonsense)?;
            let ((access, action), offset) = operation.part(operation.answered);
            let refusal = match reply.refusal.get() {
                0 => None,
                number => Some(Refusal::from_number(number).ok_or_else(nonsense)?),
            };
            let into = match action {
                Action::Get(into) if refusal.is_none() => into.part(offset, CHUNK),
                _ => Span::of(&[]),
            };
            if reply.length.get() as usize != into.len() {
                return Err(nonsense());
            }
            let Some(payload) = self.stream.take::<Reply>(into.len()) else { break };
            match (refusal, action) {
                (Some(refusal), _) => {
                    operation.failure.get_or_insert_with(|| refusal.explain(self.peer, access));
                }
                // SAFETY: `start`'s caller lends the result's place until completion.
                (None, Action::Atomic(it, result)) => unsafe {
                    it.deliver(reply.value.get(), result)
                },
                (None, _) if into.kind() == MemoryKind::Cuda => {
                    // SAFETY: likewise.
                    let copied = unsafe { self.gpu.copy(into, payload) };
                    operation.failure = operation.failure.take().or(copied.err());
                }
                // SAFETY: likewise, and the payload is as long as `into`.
                (None, _) => unsafe { Action::Get(into).apply(payload.address()) },
            }
            operation.answered += 1;
            if let Some(done) = self.pending.pop_front_if(|it| it.answered == it.requests()) {
                self.sent -= 1;
                self.awaited &= !done.is_awaited();
                self.fetching -= done.fetches();
                done.finish(self.peer, reports);
            }
        }
        Ok(())
    }
}
