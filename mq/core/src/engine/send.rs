//! A send's life, from the call to its completion.
//!
//! An eager message that leaves whole by a clear way needs no record. Any other takes its turn in
//! its link's queue, and is eager or offered according to the state of things when it leaves.

use std::mem::MaybeUninit;

use halyard_cuda::may_be_on_gpu;
use halyard_hal::{
    Buffer, Envelope, Error, MatchedQueue, Outcome, Payload, Peer, Registration, Result, SendMode,
    Span, Tag,
};

use halyard_select::Lane;

use super::flow::{ALLOWANCE, Throttle, cost};
use super::gpu::on_gpu;
use super::wire::Frame;
use super::{Engine, State, invalid};
use crate::slab::Handle;

pub struct Send {
    pub envelope: Envelope,
    pub buffer: Buffer,
    pub stage: Stage,
    /// Its place in the order in which operations began to move.
    pub number: u64,
    /// Bytes that have left.
    pub sent: usize,
    /// `None` while nobody waits for a completion.
    pub context: Option<u64>,
    /// What lets the receiver get the payload.
    pub registration: Option<(Lane, Registration)>,
    /// The engine's own copy of the payload, if `buffer` points to one.
    pub copy: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// In the link's queue, with nothing out.
    Queued(SendMode),
    /// At the head of that queue, partly out.
    Eager,
    /// Waiting for the receiver's word.
    Offered,
    /// In the link's streams, sending the first `length` bytes.
    Fetched { receive: Handle, length: usize, confirm: bool },
    /// All that was fetched is out, and the receiver has yet to confirm.
    Streamed,
    /// In the link's streams, as an active message.
    Active { handler: u32 },
}

impl Engine {
    /// Sends a short message if nothing is in its way, and says whether it did. It spares a face
    /// the making of a request; after `false`, [`MatchedQueue::send`] does whatever else it takes.
    ///
    /// # Safety
    /// The span is readable.
    #[inline(always)]
    #[doc(hidden)]
    pub unsafe fn send_at_once(&mut self, peer: Peer, tag: Tag, span: Span) -> bool {
        let length = span.len();
        let Some(link) = self.state.links.get(peer) else { return false };
        let (true, Some(route)) = (length < link.express_below, &link.route) else { return false };
        let Some(allowance) = link.allowance.checked_sub(cost(length)) else { return false };
        if may_be_on_gpu(span) && self.state.gpu.claims(span.address(), length, span.kind()) {
            return false;
        }
        // SAFETY: the caller's promise.
        let payload = unsafe { Payload::new(span.address(), length) };
        let sent =
            self.backends.send(route.lane, peer, Frame::Eager { tag, length }.header(), payload);
        if sent {
            link.allowance = allowance;
            link.traffic.sent.count(length);
        }
        sent
    }

    /// Dials `peer` if need be, listens for a throttle if that is due, and checks that it can hear.
    pub(super) fn prepare_to_send(&mut self, peer: Peer, length: usize) -> Result<()> {
        let link = self.state.dial(peer)?;
        let left = link.allowance.checked_sub(cost(length));
        link.allowance = left.unwrap_or(ALLOWANCE);
        if left.is_none() {
            self.progress();
        }
        self.state.links.of(peer).deaf.clone().map_or(Ok(()), Err)
    }

    /// Queues a send, and returns its handle unless it completed here.
    #[inline(never)]
    pub(super) fn send_in_turn(
        &mut self,
        peer: Peer,
        tag: Tag,
        buffer: Buffer,
        mode: SendMode,
        context: u64,
    ) -> Result<Option<Handle>> {
        let buffer = self.state.gpu.settle(buffer)?;
        let envelope = Envelope::new(peer, tag, buffer.len());
        self.prepare_to_send(peer, envelope.length)?;
        let sent = match buffer {
            Buffer::Span(span) if mode == SendMode::Standard && on_gpu(&buffer).is_none() => {
                // SAFETY: the poster keeps the span readable.
                self.transmit_eager(peer, tag, unsafe { Payload::new(span.address(), span.len()) })
            }
            _ => 0,
        };
        let stage = match sent {
            0 => Stage::Queued(mode),
            _ if sent < envelope.length => Stage::Eager,
            _ => {
                self.state.links.of(peer).traffic.sent.count(sent);
                return Ok(None);
            }
        };
        let number = self.state.books.ages.number();
        let handle = self.start(Send {
            envelope,
            buffer,
            stage,
            number,
            sent,
            context: None,
            registration: None,
            copy: Vec::new(),
        });
        Ok(self.state.sends.get(handle).map(|send| {
            send.context = Some(context);
            handle
        }))
    }

    /// Injects a message that cannot leave as one frame. It may be a throttle that keeps it, and
    /// then its header must still travel, or a caller that retries for ever would hang.
    ///
    /// # Safety
    /// The span is readable.
    #[inline(never)]
    pub(super) unsafe fn inject_copy(&mut self, peer: Peer, tag: Tag, span: Span) -> Result<bool> {
        let (length, limit) = (span.len(), Self::MAX_INJECT);
        if length > limit {
            return Err(invalid(format_args!(
                "cannot inject {length} bytes; the limit is {limit}"
            )));
        }
        self.prepare_to_send(peer, 0)?;
        let mut room = MaybeUninit::<[u8; Self::MAX_INJECT]>::uninit();
        // SAFETY: the caller's promise, and the length was just checked.
        let span = unsafe { self.state.gpu.bring_to_host(span, room.as_mut_ptr().cast()) }?;
        let link = self.state.links.of(peer);
        if length < link.express_below {
            link.allowance = link.allowance.max(cost(length));
            // SAFETY: the caller's promise.
            return Ok(unsafe { self.send_at_once(peer, tag, span) });
        }
        let clear =
            link.route.is_some() && link.queue.is_empty() && link.throttle != Throttle::Held;
        if clear {
            // SAFETY: the caller's promise.
            let payload = unsafe { Payload::new(span.address(), length) };
            self.send_copy(peer, tag, payload, Stage::Queued(SendMode::Standard));
        }
        Ok(clear)
    }

    /// Starts a send of the engine's own copy of `payload`, with no completion.
    pub(super) fn send_copy(&mut self, peer: Peer, tag: Tag, payload: Payload<'_>, stage: Stage) {
        let mut copy = self.state.pool.take(payload.len());
        payload.append_to(&mut copy);
        let (envelope, buffer) = (Envelope::new(peer, tag, copy.len()), Span::of(&copy).into());
        let number = self.state.books.ages.number();
        self.start(Send {
            envelope,
            buffer,
            stage,
            number,
            sent: 0,
            context: None,
            registration: None,
            copy,
        });
    }

    fn start(&mut self, send: Send) -> Handle {
        let (peer, stage, number) = (send.envelope.peer, send.stage, send.number);
        let handle = self.state.sends.insert(send);
        let link = self.state.links.of(peer);
        match stage {
            Stage::Active { .. } => link.streams.push_back(handle.index()),
            _ => link.queue.push_back(number, handle.index()),
        }
        self.transmit(peer);
        if !self.state.links.of(peer).is_drained() {
            self.state.mark_backlogged(peer);
        }
        handle
    }
}

impl State {
    /// Ends a send that is in no queue.
    pub(super) fn finish_send(&mut self, index: u32, outcome: Outcome) {
        if on_gpu(&self.sends[index].buffer).is_some() {
            self.gpu.end_send(self.sends.handle(index), &self.sends[index], &outcome);
        }
        let Send { envelope, context, registration, copy, .. } = self.sends.remove(index);
        if let Some(registration) = registration {
            self.transfers.unneeded.push(registration);
            self.chores = true;
        }
        self.pool.give(copy);
        match (context, outcome) {
            (Some(context), outcome) => self.complete(context, envelope, outcome),
            (None, Outcome::Failed(error)) => {
                self.counters.undelivered += 1;
                halyard_config::warn_once!(
                    "an injected or active message was not delivered: {error}"
                );
            }
            (None, _) => {}
        }
    }

    pub(super) fn cancel_send(&mut self, handle: Handle) {
        let Some(&mut Send { envelope: Envelope { peer, .. }, stage, .. }) = self.sends.get(handle)
        else {
            return;
        };
        match stage {
            Stage::Queued(_) => {
                let link = self.links.of(peer);
                link.queue.withdraw(self.sends[handle.index()].number);
                link.refresh();
                self.finish_send(handle.index(), Outcome::Cancelled);
            }
            // Only the receiver knows whether it has matched, so it decides.
            Stage::Offered => self.notify(peer, Frame::Cancel(handle)),
            _ => {}
        }
    }

    /// Fails every send to `peer`, now and from now on.
    #[cold]
    pub(super) fn fail_sends(&mut self, peer: Peer, error: &Error) {
        let link = self.links.of(peer);
        link.deaf.get_or_insert_with(|| error.clone());
        link.queue.clear();
        link.streams.clear();
        link.refresh();
        for index in self.sends.find_all(|send| send.envelope.peer == peer) {
            self.fail_send(index, error.clone());
        }
    }

    /// Fails a send that is in no queue.
    #[cold]
    pub(super) fn fail_send(&mut self, index: u32, error: Error) {
        if self.closing {
            self.failure_in_closing.get_or_insert_with(|| error.clone());
        }
        self.finish_send(index, Outcome::Failed(error));
    }
}

/// Takes a send out of a link's streams.
pub fn withdraw(queue: &mut std::collections::VecDeque<u32>, index: u32) {
    if let Some(at) = queue.iter().position(|&other| other == index) {
        queue.remove(at);
    }
}
