//! Takes frames from the backends. Whatever a frame says is checked before it is used, and one
//! that makes no sense fails its sender alone.

use halyard_hal::{
    Buffer, Envelope, Error, ErrorKind, Flow, Header, Payload, Peer, Result, Sink, Span,
};

use super::State;
use super::gpu::on_gpu;
use super::link::Assembling;
use super::receive::{Body, KEPT_INLINE, Receive, Stage, Target, Waiting, fill};
use super::wire::{self, Frame};
use crate::matcher::Key;
use crate::slab::Handle;

impl Sink for State {
    #[inline(always)]
    fn frame(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> Flow {
        let (tag, length) = wire::untagged(header);
        match self.links.get(peer) {
            Some(link)
                if header.kind == wire::EAGER
                    && length == payload.len()
                    && link.assembling == Assembling::Nothing
                    && link.lost.is_none() =>
            {
                link.traffic.received.count(length);
                self.whole_message(Envelope::new(peer, tag, length), payload)
            }
            // Field by field, so that on the way above the header stays in registers.
            _ => self.any_frame(peer, header.kind, header.words[0], header.words[1], payload),
        }
    }

    fn destination(&mut self, peer: Peer, header: Header, length: usize) -> Option<Span> {
        let (index, offset) = match Frame::parse(header, [].as_slice().into())? {
            Frame::Data { receive, offset } => {
                let transfer = self.transfer(peer, receive)?;
                (transfer.expects_in_place(offset).then_some(receive.index())?, offset)
            }
            Frame::More => {
                let Assembling::Receive(index) = self.links.get(peer)?.assembling else {
                    return None;
                };
                let Stage::Eager { arrived, .. } = self.receives[index].stage else { return None };
                (index, arrived)
            }
            _ => return None,
        };
        let buffer = &self.receives[index].buffer;
        let (&Buffer::Span(span), None) = (buffer, on_gpu(buffer)) else { return None };
        Some(span.part(offset, length)).filter(|part| part.len() == length)
    }

    fn finished(&mut self, peer: Peer, ticket: u64, result: Result<()>) {
        self.on_got(peer, Handle(ticket), result);
    }

    fn failed(&mut self, peer: Peer, error: Error) {
        self.fail(peer, error);
    }
}

impl State {
    #[inline(always)]
    fn whole_message(&mut self, envelope: Envelope, payload: Payload<'_>) -> Flow {
        let key = Key::new(envelope.peer, envelope.tag);
        match self.posted.take(key) {
            Some(&Waiting { target: Target::Host(span), context }) => {
                // SAFETY: the poster keeps the span writable.
                unsafe { payload.copy_to_span(span) };
                self.complete_receive(context, envelope, span.len());
            }
            Some(&Waiting { target: Target::Parked(parked), context }) => {
                self.unpack_whole(parked, context, key, payload);
            }
            None => {
                self.keep_eager(key, envelope.length, payload);
                return Flow::Continue;
            }
        }
        self.pause_if_satisfied()
    }

    #[inline(never)]
    fn unpack_whole(&mut self, parked: u32, context: u64, key: Key, payload: Payload<'_>) {
        let mut buffer = self.parked.remove(parked);
        // SAFETY: the poster keeps the buffer writable, and these are its first bytes.
        unsafe { fill(&mut self.gpu, &mut buffer, 0, payload) };
        let envelope = Envelope::new(key.source(), key.tag(), payload.len());
        self.end_receive(context, envelope, buffer, Ok(()));
    }

    /// With no receive left, a further message could only be copied aside; let it wait in the ring.
    #[inline(always)]
    fn pause_if_satisfied(&self) -> Flow {
        if self.posted.len() == 0 && self.receives.len() == 0 {
            Flow::Pause
        } else {
            Flow::Continue
        }
    }

    #[inline(never)]
    fn keep_eager(&mut self, key: Key, length: usize, payload: Payload<'_>) -> u32 {
        let body = if length <= KEPT_INLINE && length == payload.len() {
            let mut bytes = [0; KEPT_INLINE];
            payload.copy_to(&mut bytes);
            Body::Inline { length: length as u8, bytes }
        } else {
            let mut bytes = self.pool.take(length);
            payload.append_to(&mut bytes);
            Body::Eager { length, bytes }
        };
        self.keep(key, body)
    }

    #[inline(never)]
    fn any_frame(
        &mut self,
        peer: Peer,
        kind: u8,
        low: u64,
        high: u64,
        payload: Payload<'_>,
    ) -> Flow {
        let header = Header { words: [low, high], kind };
        if self.meet(peer).is_none_or(|link| link.lost.is_some()) {
            return Flow::Continue;
        }
        let completions = self.completions.len();
        let acted = match Frame::parse(header, payload) {
            // Apart, since each instruction between two pieces holds up the second's copy.
            Some(Frame::More) => self.next_piece(peer, payload),
            Some(Frame::Data { receive, offset }) => self.on_data(peer, receive, offset, payload),
            frame => frame.and_then(|frame| self.act_on(peer, frame, payload)),
        };
        if acted.is_none() {
            let message = format_args!("it sent a malformed frame of kind {}", header.kind);
            self.fail(peer, Error::new(ErrorKind::Protocol, message));
        }
        if self.completions.len() > completions {
            self.pause_if_satisfied()
        } else {
            Flow::Continue
        }
    }

    /// `None` if the frame breaks the protocol.
    fn act_on(&mut self, peer: Peer, frame: Frame, payload: Payload<'_>) -> Option<()> {
        match frame {
            Frame::Eager { tag, length } => {
                self.first_piece(Envelope::new(peer, tag, length), payload)?
            }
            Frame::More => self.next_piece(peer, payload)?,
            Frame::Offer(tag, offer) => {
                let envelope = Envelope::new(peer, tag, offer.length);
                let key = self.begin_message(envelope)?;
                match self.posted.take(key) {
                    Some(&waiting) => {
                        let receive = self.begin_receive(waiting, envelope);
                        self.accept_offer(receive, envelope, offer);
                    }
                    None => _ = self.keep(key, Body::Offer(offer)),
                }
            }
            Frame::Fetch { send, receive, length, confirm } => {
                self.on_fetch(peer, send, receive, length, confirm)?;
            }
            Frame::Data { receive, offset } => self.on_data(peer, receive, offset, payload)?,
            Frame::Done(send) => self.on_done(peer, send)?,
            Frame::Cancel(send) => self.on_cancel(peer, send),
            Frame::Cancelled(send) => self.on_cancelled(peer, send)?,
            Frame::Throttle(level) => self.on_throttle(peer, level),
            Frame::Goodbye => {
                let error = self.name_in(peer, &Error::new(ErrorKind::PeerLost, "it is closing"));
                self.fail_sends(peer, &error);
            }
            Frame::Active { handler, length } => self.on_active(peer, handler, length, payload)?,
            Frame::GpuOffer(tag) => {
                let offer = self.gpu.note_offer(peer, payload)?;
                self.act_on(peer, Frame::Offer(tag, offer), payload)?;
            }
            Frame::Borrow { send, receive, length } => {
                self.on_fetch_from_gpu(peer, send, receive, length, true)?;
            }
            Frame::Lend { receive, offset, buffer, length } => {
                self.on_lend(peer, receive, offset, buffer, length)?;
            }
            Frame::Return(buffer) => self.gpu.take_back(peer, buffer)?,
            Frame::Abort(receive) => self.on_abort(peer, receive)?,
        }
        Some(())
    }

    /// Counts a new message, unless the one before it is unfinished.
    fn begin_message(&mut self, envelope: Envelope) -> Option<Key> {
        let link = self.links.of(envelope.peer);
        link.traffic.received.count(envelope.length);
        (link.assembling == Assembling::Nothing).then(|| Key::new(envelope.peer, envelope.tag))
    }

    fn first_piece(&mut self, envelope: Envelope, payload: Payload<'_>) -> Option<()> {
        let key = self.begin_message(envelope).filter(|_| payload.len() <= envelope.length)?;
        if payload.len() == envelope.length {
            self.whole_message(envelope, payload);
        } else if let Some(&waiting) = self.posted.take(key) {
            let index = self.begin_receive(waiting, envelope);
            self.links.of(envelope.peer).assembling = Assembling::Receive(index);
            self.next_piece(envelope.peer, payload)?;
        } else {
            let index = self.keep_eager(key, envelope.length, payload);
            self.links.of(envelope.peer).assembling = Assembling::Message(index);
        }
        Some(())
    }

    fn next_piece(&mut self, peer: Peer, payload: Payload<'_>) -> Option<()> {
        let last = match self.links.of(peer).assembling {
            Assembling::Nothing => return None,
            Assembling::Message(index) => {
                let Body::Eager { length, bytes } = &mut self.messages[index].body else {
                    return None;
                };
                let left = (*length - bytes.len()).checked_sub(payload.len())?;
                payload.append_to(bytes);
                left == 0
            }
            Assembling::Receive(index) => {
                let Receive { buffer, stage: Stage::Eager { envelope, arrived }, .. } =
                    &mut self.receives[index]
                else {
                    return None;
                };
                let (envelope, left) =
                    (*envelope, (envelope.length - *arrived).checked_sub(payload.len())?);
                // SAFETY: the poster keeps the buffer writable, and pieces come in order.
                unsafe { fill(&mut self.gpu, buffer, *arrived, payload) };
                *arrived += payload.len();
                if left == 0 {
                    let Receive { buffer, context, .. } = self.receives.remove(index);
                    self.end_receive(context, envelope, buffer, Ok(()));
                }
                left == 0
            }
        };
        if last {
            self.links.of(peer).assembling = Assembling::Nothing;
        }
        Some(())
    }
}
