//! Turns what a link holds into frames, as far as its backend has room.

use halyard_hal::{Buffer, Outcome, Payload, Peer, Reach, Rights, SendMode, Tag};
use halyard_select::Backends;

use super::flow::Throttle;
use super::gpu::on_gpu;
use super::link::Route;
use super::receive::KEPT_INLINE;
use super::send::{Send, Stage};
use super::wire::{Frame, MAX_EAGER, Offer};
use super::{Engine, invalid};
use crate::slab::Handle;

/// Frames to one peer in one call, so that a long stream leaves time for the others.
const BURST: u32 = 64;

/// Why a send's next frame did not leave.
pub enum Stop {
    Full,
    PackerStalled,
}

/// The way to one peer.
pub struct Way<'a> {
    pub backends: &'a mut Backends,
    pub route: Route,
    pub peer: Peer,
    frames: u32,
}

impl Engine {
    /// Puts out as much of an eager message as a clear way takes, and says how many bytes.
    pub(super) fn transmit_eager(&mut self, peer: Peer, tag: Tag, payload: Payload<'_>) -> usize {
        let (link, length) = (self.state.links.of(peer), payload.len());
        let is_eager = |route: &Route| length <= route.reach.eager_limit.min(MAX_EAGER);
        let Some(Route { lane, reach }) =
            link.route.filter(|it| link.express_below > 0 && is_eager(it))
        else {
            return 0;
        };
        let (mut frame, mut sent, most) =
            (Frame::Eager { tag, length }, 0, piece_length(reach, length));
        while sent < length {
            let piece = payload.skip(sent).take(most);
            if !self.backends.send(lane, peer, frame.header(), piece) {
                break;
            }
            (frame, sent) = (Frame::More, sent + piece.len());
        }
        sent
    }

    /// Says whether any frame left.
    pub(super) fn transmit_backlog(&mut self) -> bool {
        let (mut any, mut at) = (false, 0);
        while let Some(&peer) = self.state.backlogged.get(at) {
            any |= self.transmit(peer);
            let link = self.state.links.of(peer);
            // A link that waits for its route or its throttle is marked again when that changes.
            let held = link.throttle == Throttle::Held
                && link.notices.is_empty()
                && link.streams.is_empty()
                && link.gets.is_empty()
                && link.queue.front().is_some_and(|&send| self.state.sends[send].sent == 0);
            if link.is_drained() || link.route.is_none() || held {
                link.backlogged = false;
                self.state.backlogged.swap_remove(at);
            } else {
                at += 1;
            }
        }
        any
    }

    /// Says whether any frame left.
    pub(super) fn transmit(&mut self, peer: Peer) -> bool {
        let state = &mut self.state;
        let link = state.links.of(peer);
        let Some(route) = link.route.filter(|_| link.lost.is_none()) else { return false };
        let mut way = Way { backends: &mut self.backends, route, peer, frames: 0 };
        // SAFETY: a receive's buffer stays writable until its get has finished or its peer is gone.
        let mut start = |get: &mut _| unsafe { way.backends.start(route.lane, peer, get) };
        while link.gets.pop_front_if(&mut start).is_some() {
            way.frames += 1;
        }
        let mut stopped = None;
        while stopped.is_none() && way.frames < BURST {
            let link = state.links.of(peer);
            let unheld =
                |send: &u32| link.throttle != Throttle::Held || state.sends[*send].sent > 0;
            let mut finished = None;
            if let Some(&notice) = link.notices.front() {
                stopped = way.notify(notice).map(|()| link.notices.pop_front()).err();
            } else if let Some(index) = link.queue.front().copied().filter(unheld) {
                let handle = state.sends.handle(index);
                let send = &mut state.sends[index];
                stopped = match on_gpu(&send.buffer) {
                    Some(span) => {
                        let means = (&mut *state.gpu, &mut state.pool);
                        way.advance_from_gpu(means, (send, span), handle, link.throttle).err()
                    }
                    None => way.advance_queued(send, handle, link.throttle).err(),
                };
                let complete = send.stage == Stage::Eager && send.sent == send.envelope.length;
                if complete || send.stage == Stage::Offered {
                    link.queue.pop_front();
                    link.traffic.sent.count(send.envelope.length);
                    finished = complete.then_some(index);
                }
            } else if let Some(&index) = link.streams.front() {
                let send = &mut state.sends[index];
                match way.advance_stream(send) {
                    Ok(true) => {
                        link.streams.pop_front();
                        match send.stage {
                            Stage::Fetched { confirm: true, .. } => send.stage = Stage::Streamed,
                            Stage::Fetched { .. } => finished = Some(index),
                            _ => {
                                link.traffic.sent.count(send.envelope.length);
                                finished = Some(index);
                            }
                        }
                    }
                    result => stopped = result.err(),
                }
            } else {
                break;
            }
            if let Some(index) = finished {
                state.finish_send(index, Outcome::Done);
            }
        }
        state.links.of(peer).refresh();
        if let Some(Stop::PackerStalled) = stopped {
            // Part of the message may be out, so the stream cannot go on.
            state.fail(peer, invalid("a packer wrote nothing before the end of a message to it"));
        }
        way.frames > 0
    }
}

/// How many of `length` bytes go in a frame: a share, so that the receiver copies one piece while
/// we copy the next.
#[inline]
fn piece_length(reach: Reach, length: usize) -> usize {
    let share = match length.div_ceil(1 << 10) {
        ..=16 => length / 2,
        17..=64 => length / 4,
        _ => length / 8,
    };
    share.next_multiple_of(reach.min_piece).clamp(reach.min_piece, reach.max_payload)
}

impl Way<'_> {
    pub fn count(&mut self, sent: bool) -> Result<(), Stop> {
        self.frames += u32::from(sent);
        if sent { Ok(()) } else { Err(Stop::Full) }
    }

    pub fn notify(&mut self, frame: Frame) -> Result<(), Stop> {
        let sent =
            self.backends.send(self.route.lane, self.peer, frame.header(), frame.tail().payload());
        self.count(sent)
    }

    pub fn eager_limit(&self, throttle: Throttle) -> usize {
        match throttle {
            Throttle::Open => self.route.reach.eager_limit.min(MAX_EAGER),
            _ => KEPT_INLINE,
        }
    }

    /// Sends the next frame of the send at the head of the queue.
    pub fn advance_queued(
        &mut self,
        send: &mut Send,
        handle: Handle,
        throttle: Throttle,
    ) -> Result<(), Stop> {
        let (tag, length) = (send.envelope.tag, send.envelope.length);
        match send.stage {
            Stage::Queued(SendMode::Standard) if length <= self.eager_limit(throttle) => {
                self.send_piece(Frame::Eager { tag, length }, send, length)?;
                send.stage = Stage::Eager;
            }
            Stage::Queued(_) => {
                let (address, key) = self.expose(send);
                self.notify(Frame::Offer(tag, Offer { length, send: handle, address, key }))?;
                send.stage = Stage::Offered;
            }
            _ => self.send_piece(Frame::More, send, length)?,
        }
        Ok(())
    }

    /// Where the receiver may read the payload and with which key, or zeros if it may not.
    fn expose(&mut self, send: &mut Send) -> (u64, u64) {
        let (Route { lane, reach }, &Buffer::Span(span)) = (self.route, &send.buffer) else {
            return (0, 0);
        };
        if !reach.transfers.contains(Rights::READ) {
            return (if reach.get_limit > 0 { span.address() as u64 } else { 0 }, 0);
        }
        // A short message is offered only to be matched first, and is not worth a registration.
        if send.registration.is_none() && span.len() > reach.eager_limit.max(Engine::MAX_INJECT) {
            // SAFETY: the poster keeps the span readable until it has seen the send complete.
            match unsafe { self.backends.register(lane, span, Rights::READ) } {
                Ok(registration) => send.registration = Some((lane, registration)),
                Err(error) => {
                    halyard_config::warn_once!("{error}. Long messages are copied instead")
                }
            }
        }
        send.registration.map_or((0, 0), |(_, it)| (span.address() as u64, it.key))
    }

    /// Sends the next frame of a stream, and says whether that was its last.
    fn advance_stream(&mut self, send: &mut Send) -> Result<bool, Stop> {
        let whole = send.envelope.length;
        let (frame, end) = match send.stage {
            Stage::Fetched { receive, length, .. } => {
                (Frame::Data { receive, offset: send.sent }, length)
            }
            Stage::Active { handler } => (Frame::Active { handler, length: whole }, whole),
            _ => unreachable!("no other stage is in a link's streams"),
        };
        self.send_piece(frame, send, end)?;
        Ok(send.sent >= end)
    }

    /// Sends `frame` with the next of the send's first `end` bytes.
    fn send_piece(&mut self, frame: Frame, send: &mut Send, end: usize) -> Result<(), Stop> {
        let Route { lane, reach } = self.route;
        let piece = piece_length(reach, end);
        let mut length = piece.min(end - send.sent);
        let sent = match &mut send.buffer {
            Buffer::Span(span) => {
                // SAFETY: the poster keeps the span readable, and `end` is within it.
                let payload =
                    unsafe { Payload::new(span.address().wrapping_add(send.sent), length) };
                self.backends.send(lane, self.peer, frame.header(), payload)
            }
            Buffer::Packed(packer) => {
                // Past `end` if need be, since a packer may be unable to stop just there.
                let room = piece.min(send.envelope.length - send.sent);
                self.backends.send_with(lane, self.peer, frame.header(), room, |room| {
                    length = if room.is_empty() { 0 } else { packer.pack(room).min(room.len()) };
                    length
                })
            }
        };
        self.count(sent)?;
        send.sent += length;
        if length == 0 && send.sent < end { Err(Stop::PackerStalled) } else { Ok(()) }
    }
}
