//! Moves the payload of an offer once a receive has matched it.
//!
//! The receiver asks the sender to stream it, so that both cores copy. Where the backend can read
//! the sender's memory, the receiver also reads from the far end whenever the stream falls silent,
//! so a sender that makes no calls delays nothing. If the message is short, it only reads. The
//! sender never writes the receiver's memory.
//!
//! A backend with transfers of its own is instead asked to get the whole payload.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use halyard_hal::{
    Buffer, Envelope, ErrorKind, Operation, Outcome, Payload, Peer, Registration, Result, Rights,
};
use halyard_select::Lane;

use super::gpu::on_gpu;
use super::receive::{Body, Receive, Stage, fill, fill_past_caches};
use super::send::{self, Send, withdraw};
use super::wire::{Frame, Offer};
use super::{Engine, State};
use crate::slab::Handle;

/// The most that one call to progress reads of a message that is not streamed.
const READ_PIECE: usize = 1 << 20;
/// The most that it reads of a streamed one, whose sender may resume at any time.
const HELP_PIECE: usize = 128 << 10;
/// How long the streams may be silent before the receiver helps itself.
const PATIENCE: Duration = Duration::from_micros(20);
/// With more bytes on their way, the first will have left the caches before anyone reads them.
const OUTGROWS_CACHES: usize = 16 << 20;

/// A matched offer. The bytes from `front` to `back` are still missing.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub envelope: Envelope,
    pub send: Handle,
    /// Where we may read the payload, or 0.
    address: u64,
    pub front: usize,
    pub back: usize,
    mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// We read it all.
    Read,
    /// The sender streams it, and is done when it has.
    Stream,
    /// The sender streams it, we may read too, and we confirm the end.
    Both,
}

impl Transfer {
    /// Whether the stream's next bytes belong at `offset`, and nothing else writes the buffer.
    pub fn expects_in_place(&self, offset: usize) -> bool {
        self.mode == Mode::Stream && self.front == offset
    }
}

/// The receives whose payload we can read by ourselves. Handles of finished ones may linger.
#[derive(Default)]
pub struct Transfers {
    reading: VecDeque<Handle>,
    helping: VecDeque<Handle>,
    /// Whether a streamed frame came since progress last looked.
    streamed: bool,
    silent_since: Option<Instant>,
    /// Unmatched offers by sender and send, as of the arrival with the number `filed_up_to`.
    offers: HashMap<(Peer, u64), Handle>,
    filed_up_to: u64,
    /// Registrations of finished sends. They end before the call that finished those returns.
    pub unneeded: Vec<(Lane, Registration)>,
}

impl Transfers {
    pub fn stop_reading(&mut self) {
        self.reading.clear();
        self.helping.clear();
    }

    #[inline]
    pub fn can_advance(&self) -> bool {
        !self.reading.is_empty() || !self.helping.is_empty()
    }
}

impl Engine {
    /// Reads one piece of one transfer if that is due, and says whether it did.
    pub(super) fn advance_transfers(&mut self) -> bool {
        let State { transfers, receives, .. } = &mut self.state;
        if !transfers.can_advance() {
            return false;
        }
        let mut unreadable = |handle: &mut Handle| {
            let stage = receives.get(*handle).map(|receive| &receive.stage);
            !matches!(stage, Some(Stage::Rendezvous(Transfer { address: 1.., .. })))
        };
        while transfers.reading.pop_front_if(&mut unreadable).is_some() {}
        while transfers.helping.pop_front_if(&mut unreadable).is_some() {}
        while transfers.helping.pop_back_if(&mut unreadable).is_some() {}
        if std::mem::take(&mut transfers.streamed) || transfers.helping.is_empty() {
            transfers.silent_since = None;
        } else if transfers.silent_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
            && let Some(&oldest) = transfers.helping.front()
        {
            self.read_piece(oldest, HELP_PIECE);
            return true;
        }
        let next = transfers.reading.front().copied();
        next.inspect(|&handle| self.read_piece(handle, READ_PIECE)).is_some()
    }

    pub(super) fn deregister_finished(&mut self) {
        for (lane, registration) in self.state.transfers.unneeded.drain(..) {
            self.backends.deregister(lane, registration);
        }
    }

    fn read_piece(&mut self, handle: Handle, limit: usize) {
        let state = &mut self.state;
        let Receive { buffer: Buffer::Span(span), stage: Stage::Rendezvous(transfer), .. } =
            &mut state.receives[handle.index()]
        else {
            unreachable!("only transfers into spans are read");
        };
        let peer = transfer.envelope.peer;
        let link = state.links.of(peer);
        let Some(route) = link.route.as_mut().filter(|_| link.lost.is_none()) else { return };
        let start = transfer.back.saturating_sub(limit).max(transfer.front);
        let (piece, from) =
            (span.part(start, transfer.back - start), transfer.address.wrapping_add(start as u64));
        // SAFETY: the poster keeps the span writable, and the piece lies within the offer.
        match unsafe { self.backends.get(route.lane, peer, piece, from) } {
            Ok(()) => {
                transfer.back = start;
                state.counters.bytes_read += piece.len() as u64;
                state.finish_if_whole(handle.index());
            }
            Err(error) => {
                if error.kind() == ErrorKind::Unsupported {
                    route.reach.get_limit = 0;
                    halyard_config::warn_once!("{error}. Long messages are copied twice instead");
                }
                halyard_config::debug!("streaming a message from {peer}: {error}");
                state.counters.reads_refused += 1;
                transfer.address = 0;
                if transfer.mode == Mode::Read {
                    transfer.mode = Mode::Stream;
                    let fetch = transfer.fetch(handle);
                    state.notify(peer, fetch);
                }
            }
        }
    }
}

impl Transfer {
    pub fn fetch(&self, receive: Handle) -> Frame {
        Frame::Fetch {
            send: self.send,
            receive,
            length: self.back,
            confirm: self.mode == Mode::Both,
        }
    }
}

/// The receiver's side.
impl State {
    pub(super) fn accept_offer(&mut self, index: u32, envelope: Envelope, offer: Offer) {
        let (handle, receive) = (self.receives.handle(index), &mut self.receives[index]);
        let wanted = offer.length.min(receive.buffer.len());
        let route = self.links.of(envelope.peer).route;
        let reach = route.map(|route| route.reach).unwrap_or_default();
        let note = self.gpu.take_note(envelope.peer, offer.send);
        let reachable = on_gpu(&receive.buffer).is_none_or(|it| self.gpu.nic_reaches(route, it));
        let (get_limit, gets) = (reach.get_limit, reach.transfers.contains(Rights::READ));
        let local = match receive.buffer {
            Buffer::Span(span) if offer.address != 0 && reachable => Some(span.part(0, wanted)),
            _ => None,
        };
        let readable = local.is_some() && (gets || get_limit > 0);
        let mode = match readable {
            _ if wanted == 0 => Mode::Read,
            false => Mode::Stream,
            true if gets || wanted <= get_limit => Mode::Read,
            true => Mode::Both,
        };
        let address = if readable { offer.address } else { 0 };
        let transfer =
            Transfer { envelope, send: offer.send, address, front: 0, back: wanted, mode };
        receive.stage = Stage::Rendezvous(transfer);
        self.counters.rendezvous += 1;
        self.chores = true;
        match (mode, local) {
            (Mode::Read, _) if wanted == 0 => return self.finish_if_whole(index),
            (Mode::Read, Some(local)) if gets => {
                let (ticket, key, operation) = (handle.0, offer.key, Operation::Get);
                let get = halyard_hal::Transfer {
                    ticket,
                    local,
                    address,
                    key,
                    operands: [0; 2],
                    operation,
                };
                self.links.of(envelope.peer).gets.push_back(get);
                return self.mark_backlogged(envelope.peer);
            }
            (Mode::Read, _) => return self.transfers.reading.push_back(handle),
            (Mode::Both, _) => self.transfers.helping.push_back(handle),
            (Mode::Stream, _) => {}
        }
        match note {
            Some(note) => self.pull(envelope.peer, handle, note),
            None => self.notify(envelope.peer, transfer.fetch(handle)),
        }
    }

    /// The backend has ended the get of a whole payload.
    pub(super) fn on_got(&mut self, peer: Peer, receive: Handle, result: Result<()>) {
        let Some(&mut Transfer { back, .. }) = self.transfer(peer, receive) else { return };
        if on_gpu(&self.receives[receive.index()].buffer).is_some() {
            self.gpu.count_rdma(back, result.as_ref().copied());
        }
        let Some(transfer) = self.transfer(peer, receive) else { return };
        if let Err(error) = result {
            halyard_config::debug!("streaming a message from {peer}: {error}");
            transfer.mode = Mode::Stream;
            let fetch = transfer.fetch(receive);
            self.counters.reads_refused += 1;
            return self.notify(peer, fetch);
        }
        self.counters.bytes_read += std::mem::take(&mut transfer.back) as u64;
        self.finish_if_whole(receive.index());
    }

    /// The transfer from `peer` that `receive` names, if it is still under way.
    pub(super) fn transfer(&mut self, peer: Peer, receive: Handle) -> Option<&mut Transfer> {
        match &mut self.receives.get(receive)?.stage {
            Stage::Rendezvous(transfer) if transfer.envelope.peer == peer => Some(transfer),
            _ => None,
        }
    }

    pub(super) fn on_data(
        &mut self,
        peer: Peer,
        receive: Handle,
        offset: usize,
        payload: Payload<'_>,
    ) -> Option<()> {
        self.transfers.streamed = true;
        // We may have read the rest ourselves while this was on its way.
        let Some(transfer) = self.transfer(peer, receive) else { return Some(()) };
        (transfer.mode != Mode::Read && offset == transfer.front).then_some(())?;
        let missing = payload.take(transfer.back - offset);
        transfer.front += missing.len();
        let awaited = transfer.envelope.length.saturating_mul(self.receives.len());
        self.counters.bytes_streamed += missing.len() as u64;
        let buffer = &mut self.receives[receive.index()].buffer;
        // SAFETY: the poster keeps the buffer writable, and the offset was just checked.
        unsafe {
            if awaited > OUTGROWS_CACHES {
                fill_past_caches(&mut self.gpu, buffer, offset, missing);
            } else {
                fill(&mut self.gpu, buffer, offset, missing);
            }
        }
        self.finish_if_whole(receive.index());
        Some(())
    }

    pub(super) fn finish_if_whole(&mut self, index: u32) {
        let Stage::Rendezvous(transfer) = self.receives[index].stage else { return };
        if transfer.front == transfer.back {
            let Receive { buffer, context, .. } = self.receives.remove(index);
            self.end_receive(context, transfer.envelope, buffer, Ok(()));
            if transfer.mode != Mode::Stream {
                self.notify(transfer.envelope.peer, Frame::Done(transfer.send));
            }
        }
    }

    /// The unexpected message that is this send of `peer`. Offers are filed only when one is sought.
    fn find_offer(&mut self, peer: Peer, send: Handle) -> Option<u32> {
        let Transfers { offers, filed_up_to, .. } = &mut self.transfers;
        if offers.len() > 2 * self.messages.len() {
            (*offers, *filed_up_to) = Default::default();
        }
        let filed = std::mem::replace(filed_up_to, self.unexpected.last_number());
        for (index, key) in self.unexpected.since(filed) {
            if let Body::Offer(offer) = self.messages[index].body {
                offers.insert((key.source(), offer.send.0), self.messages.handle(index));
            }
        }
        let message = offers.remove(&(peer, send.0))?;
        self.messages.get(message).filter(|it| !it.claimed).map(|_| message.index())
    }

    pub(super) fn on_cancel(&mut self, peer: Peer, send: Handle) {
        if let Some(index) = self.find_offer(peer, send) {
            self.unexpected.remove(index);
            self.remove_message(index);
            self.gpu.take_note(peer, send);
            self.notify(peer, Frame::Cancelled(send));
        }
    }
}

/// The sender's side. Each answer is `None` if the frame breaks the protocol.
impl State {
    /// The send to `peer` that a frame names; `Some(None)` if we have given up on that peer.
    pub(super) fn answered(&mut self, peer: Peer, send: Handle) -> Option<Option<&mut Send>> {
        if self.links.of(peer).deaf.is_some() {
            return Some(None);
        }
        self.sends.get(send).filter(|send| send.envelope.peer == peer).map(Some)
    }

    pub(super) fn on_fetch(
        &mut self,
        peer: Peer,
        handle: Handle,
        receive: Handle,
        length: usize,
        confirm: bool,
    ) -> Option<()> {
        let Some(send) = self.answered(peer, handle)? else { return Some(()) };
        if on_gpu(&send.buffer).is_some() {
            return self.on_fetch_from_gpu(peer, handle, receive, length, false);
        }
        (send.stage == send::Stage::Offered && length <= send.envelope.length).then_some(())?;
        send.stage = send::Stage::Fetched { receive, length, confirm };
        self.links.of(peer).streams.push_back(handle.index());
        self.mark_backlogged(peer);
        Some(())
    }

    pub(super) fn on_done(&mut self, peer: Peer, handle: Handle) -> Option<()> {
        let Some(send) = self.answered(peer, handle)? else { return Some(()) };
        match send.stage {
            send::Stage::Offered | send::Stage::Streamed => {}
            send::Stage::Fetched { confirm: true, .. } => {
                withdraw(&mut self.links.of(peer).streams, handle.index())
            }
            _ => return None,
        }
        self.finish_send(handle.index(), Outcome::Done);
        Some(())
    }

    pub(super) fn on_cancelled(&mut self, peer: Peer, handle: Handle) -> Option<()> {
        let Some(send) = self.answered(peer, handle)? else { return Some(()) };
        (send.stage == send::Stage::Offered)
            .then(|| self.finish_send(handle.index(), Outcome::Cancelled))
    }
}
