//! Streams fetched sends from GPUs through bounce buffers, copying pieces ahead while earlier ones
//! leave. A local peer is lent the buffers themselves, and any other is sent their bytes.
//!
//! Each peer holds a few buffers at most. One that finds the pool empty goes on without it, piece
//! by piece, so a peer that stalls can slow the others but never stop them.

use std::collections::VecDeque;

use halyard_config::{Settings, warn_once};
use halyard_cuda::{Mark, Pool};
use halyard_hal::{Error, Outcome, Payload, Peer, Result, Span};

use super::super::link::Route;
use super::super::send::{Send, Stage};
use super::super::wire::Frame;
use super::super::{Engine, State};
use super::{Gpu, on_gpu};
use crate::slab::Handle;

/// The pieces that may be on their way to one peer.
const WINDOW: usize = 8;
/// Below this, a piece's own cost outweighs the overlap that it buys.
const SHORTEST_PIECE: usize = 128 << 10;
/// Frames to one peer in one call, so that a long stream leaves time for the others.
const BURST: usize = 16;

/// The part of a fetched send that is not yet cut into pieces.
#[derive(Clone, Copy)]
struct Order {
    send: Handle,
    receive: Handle,
    rest: Span,
    offset: usize,
    /// Whether the receiver has mapped our pool.
    lend: bool,
}

/// Some bytes on their way to the host.
pub struct Piece {
    length: usize,
    home: Home,
}

enum Home {
    Buffer(usize, Mark),
    Spare(Vec<u8>),
    Nowhere(Error),
}

pub struct Feed {
    peer: Peer,
    orders: VecDeque<Order>,
    /// Each with its order as that stood before the cut.
    pieces: VecDeque<(Order, Piece)>,
    /// The bytes of the first piece that have left.
    sent: usize,
}

pub fn pool_of<'a>(pool: &'a mut Option<Pool>, settings: &Settings) -> Result<&'a mut Pool> {
    Ok(match pool {
        Some(pool) => pool,
        None => pool.insert(Pool::new(settings.cuda_pool_bytes, settings.cuda_piece_bytes)?),
    })
}

impl Gpu {
    /// The next piece of a message of `whole` bytes: short enough that several overlap.
    fn cut(&self, rest: Span, whole: usize) -> Span {
        let length = (whole / 2).next_multiple_of(SHORTEST_PIECE).max(SHORTEST_PIECE);
        rest.part(0, length.min(self.settings.cuda_piece_bytes))
    }

    /// Starts copying `from` to a bounce buffer, if one is free.
    fn download(&mut self, from: Span) -> Option<Piece> {
        let pool = pool_of(&mut self.pool, &self.settings).ok()?;
        let buffer = pool.take()?;
        let to = pool.buffers().part(buffer, from.len())?;
        // SAFETY: the poster keeps the span readable, and a send's end waits for its pieces.
        let home = match unsafe { self.mover.download(from, pool.buffers(), to) } {
            Ok(mark) => Home::Buffer(buffer, mark),
            Err(error) => {
                pool.give(buffer);
                Home::Nowhere(error)
            }
        };
        Some(Piece { length: from.len(), home })
    }

    fn read_spare(&mut self, from: Span) -> Piece {
        warn_once!(
            "all bounce buffers are in use, so GPU messages are slower; raise HALYARD_CUDA_POOL_BYTES"
        );
        self.counters.pool_exhausted += 1;
        let mut bytes = vec![0; from.len()];
        // SAFETY: the poster keeps the span readable.
        let read = unsafe { self.mover.read(from, bytes.as_mut_ptr()) };
        Piece { length: from.len(), home: read.map_or_else(Home::Nowhere, |()| Home::Spare(bytes)) }
    }

    /// Starts on an offer before it is fetched. It may never be, so half the pool is left alone.
    pub(super) fn prefetch(&mut self, send: Handle, span: Span) {
        let wanted = !span.is_empty() && self.pool.as_ref().is_none_or(Pool::has_plenty);
        if let Some(piece) = wanted.then(|| self.download(self.cut(span, span.len()))).flatten() {
            self.prefetched.insert(send.0, piece);
        }
    }

    fn discard(&mut self, piece: Piece) {
        if let (Home::Buffer(buffer, mark), Some(pool)) = (piece.home, &mut self.pool) {
            // It needs neither a peer nor a free multiprocessor.
            _ = self.mover.wait(mark);
            pool.give(buffer);
        }
    }

    /// Begins to stream `span`, which is all that was fetched of `send`.
    pub fn feed(&mut self, peer: Peer, send: Handle, receive: Handle, span: Span, lend: bool) {
        let order = Order { send, receive, rest: span, offset: 0, lend };
        match self.feeds.iter_mut().find(|feed| feed.peer == peer) {
            Some(feed) => feed.orders.push_back(order),
            None => self.feeds.push(Feed {
                peer,
                orders: [order].into(),
                pieces: VecDeque::new(),
                sent: 0,
            }),
        }
    }

    /// Stops all that reads the buffer of a send which is ending.
    #[inline(never)]
    pub fn end_send(&mut self, handle: Handle, send: &Send, outcome: &Outcome) {
        if let Some(piece) = self.prefetched.remove(&handle.0) {
            self.discard(piece);
        }
        if let Outcome::Done = outcome {
            if send.stage == Stage::Offered && send.registration.is_some() {
                self.count_rdma(send.envelope.length, Ok(()));
            }
        } else if let Some(feed) = self.feeds.iter_mut().find(|it| it.peer == send.envelope.peer) {
            if feed.pieces.front().is_some_and(|(order, _)| order.send == handle) {
                feed.sent = 0;
            }
            feed.orders.retain(|order| order.send != handle);
            let (own, others) = feed.pieces.drain(..).partition(|(order, _)| order.send == handle);
            feed.pieces = others;
            VecDeque::into_iter(own).for_each(|(_, piece)| self.discard(piece));
        }
    }

    /// Takes back a buffer that `peer` was lent. `None` if it was not.
    pub fn take_back(&mut self, peer: Peer, buffer: usize) -> Option<()> {
        self.lent.swap_remove(self.lent.iter().position(|&loan| loan == (peer, buffer))?);
        self.pool.as_mut().map(|pool| pool.give(buffer))
    }

    /// Takes back all that `peer` was lent, since it has hung up.
    pub fn take_all_back(&mut self, peer: Peer) {
        while let Some(&(_, buffer)) = self.lent.iter().find(|(borrower, _)| *borrower == peer) {
            self.take_back(peer, buffer);
        }
    }

    /// Cuts the next piece of a feed if there is room for it, and says whether it did.
    fn top_up(&mut self, index: usize) -> bool {
        let feed = &self.feeds[index];
        let Some(&order) = feed.orders.front() else { return false };
        let held = feed.pieces.len() + self.lent.iter().filter(|(to, _)| *to == feed.peer).count();
        if held >= WINDOW {
            return false;
        }
        let from = self.cut(order.rest, order.offset + order.rest.len());
        let ahead = self.prefetched.remove(&order.send.0);
        let piece = ahead.or_else(|| self.download(from));
        let Some(mut piece) = piece.or_else(|| (held == 0).then(|| self.read_spare(from))) else {
            return false;
        };
        piece.length = piece.length.min(order.rest.len());
        let feed = &mut self.feeds[index];
        let (rest, offset) =
            (order.rest.part(piece.length, usize::MAX), order.offset + piece.length);
        feed.orders[0] = Order { rest, offset, ..order };
        feed.orders.pop_front_if(|order| order.rest.is_empty());
        feed.pieces.push_back((order, piece));
        true
    }
}

impl Engine {
    /// Says whether anything happened.
    pub(super) fn advance_feeds(&mut self) -> bool {
        let mut any = false;
        for index in (0..self.state.gpu.feeds.len()).rev() {
            let link = self.state.links.get(self.state.gpu.feeds[index].peer);
            if let Some(route) = link.filter(|link| link.lost.is_none()).and_then(|it| it.route) {
                // In turns, so that no piece that is ready waits while later ones are started.
                for _ in 0..BURST {
                    if !(self.state.gpu.top_up(index) | self.send_from(index, route)) {
                        break;
                    }
                    any = true;
                }
            }
            let feeds = &mut self.state.gpu.feeds;
            if feeds[index].orders.is_empty() && feeds[index].pieces.is_empty() {
                feeds.swap_remove(index);
            }
        }
        any
    }

    /// Sends the next frame of a feed if it is ready and there is room, and says whether it did.
    fn send_from(&mut self, index: usize, Route { lane, reach }: Route) -> bool {
        let Gpu { feeds, mover, pool, lent, counters, .. } = &mut *self.state.gpu;
        let Feed { peer, pieces, sent, .. } = &mut feeds[index];
        let Some(&(order, Piece { length, ref home })) = pieces.front() else { return false };
        let (Order { receive, offset, .. }, peer) = (order, *peer);
        let (buffer, bytes) = match *home {
            Home::Buffer(buffer, mark) => match mover.has_reached(mark) {
                Ok(true) => {
                    (Some(buffer), pool.as_ref().and_then(|it| it.buffers().part(buffer, length)))
                }
                Ok(false) => return false,
                Err(error) => return self.state.abort(peer, order, error),
            },
            Home::Spare(ref bytes) => (None, Some(Span::of(bytes))),
            Home::Nowhere(ref error) => {
                let error = error.clone();
                return self.state.abort(peer, order, error);
            }
        };
        if let Some(buffer) = buffer.filter(|_| order.lend) {
            let frame = Frame::Lend { receive, offset, buffer, length };
            if !self.backends.send(lane, peer, frame.header(), frame.tail().payload()) {
                return false;
            }
            counters.shared_bytes += length as u64;
            lent.push((peer, buffer));
        } else {
            let next = bytes.expect("a piece lies in its home").part(*sent, reach.max_payload);
            // SAFETY: the piece keeps its home.
            let payload = unsafe { Payload::new(next.address(), next.len()) };
            let header = Frame::Data { receive, offset: offset + *sent }.header();
            if !self.backends.send(lane, peer, header, payload) {
                return false;
            }
            *sent += next.len();
            if *sent < length {
                return true;
            }
            if let (Some(buffer), Some(pool)) = (buffer, pool) {
                pool.give(buffer);
            }
        }
        *sent = 0;
        pieces.pop_front();
        if length == order.rest.len() {
            self.state.finish_send(order.send.index(), Outcome::Done);
        }
        true
    }
}

impl State {
    /// Fails a send whose buffer cannot be read, and its receive.
    #[cold]
    fn abort(&mut self, peer: Peer, order: Order, cause: Error) -> bool {
        let error =
            Error::new(cause.kind(), format_args!("cannot read a message from its GPU: {cause}"));
        self.notify(peer, Frame::Abort(order.receive));
        self.fail_send(order.send.index(), error);
        true
    }

    /// Like [`State::on_fetch`] for a send from a GPU. With `lend`, the receiver has mapped our pool.
    pub(in super::super) fn on_fetch_from_gpu(
        &mut self,
        peer: Peer,
        handle: Handle,
        receive: Handle,
        length: usize,
        lend: bool,
    ) -> Option<()> {
        let Some(send) = self.answered(peer, handle)? else { return Some(()) };
        let fits = send.stage == Stage::Offered && (1..=send.envelope.length).contains(&length);
        let span = on_gpu(&send.buffer).filter(|_| fits)?;
        send.stage = Stage::Fetched { receive, length, confirm: false };
        self.gpu.feed(peer, handle, receive, span.part(0, length), lend);
        self.chores = true;
        Some(())
    }
}
