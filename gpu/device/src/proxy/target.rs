//! Carries out other proxies' requests, each rank's in the order of their numbers.
//!
//! A station waits only for its own GPU and for a receive that the origin has posted already, so
//! requests are served however full the origin's side is.

use halyard::raw::{Completion, MatchedQueue, SendMode};
use halyard::{Outcome, Result};

use super::Links;
use super::mover::Mover;
use super::wire::{self, FRAME_BYTES, Frame, RECORD_BYTES, Record, Step, kind};
use crate::layout::Cell;

pub const STATIONS: usize = 16;

/// Holds one request, from its receive until its reply has left.
struct Station {
    request: Frame,
    reply: Frame,
    rank: usize,
    number: u64,
    refused: bool,
    /// It has one once the request has been carried out.
    ticket: Option<u64>,
}

pub struct Target {
    stations: Vec<Station>,
    /// The stations whose request has come and whose reply has not been sent.
    occupied: Vec<usize>,
    /// The number of each rank's next request.
    expected: Vec<u64>,
}

impl Target {
    pub fn new(ranks: usize, mut frame: impl FnMut() -> Frame) -> Self {
        let station = |_| Station {
            request: frame(),
            reply: frame(),
            rank: 0,
            number: 0,
            refused: false,
            ticket: None,
        };
        let stations = (0..STATIONS).map(station).collect();
        Self { stations, occupied: Vec::new(), expected: vec![0; ranks] }
    }

    pub fn listen(&mut self, links: &mut Links, index: usize) -> Result<()> {
        let buffer = self.stations[index].request.span(FRAME_BYTES).into();
        // SAFETY: the station is unused until the receive completes, and outlives the engine.
        unsafe {
            links.engine.receive(wire::any_request(), buffer, Step::RequestReceived.of(index))
        }
        .map(drop)
    }

    pub fn on_request(&mut self, links: &mut Links, index: usize, end: Completion) -> Result<()> {
        let Completion { envelope, outcome, .. } = end;
        let (Outcome::Done, Some(rank)) = (outcome, links.rank_of(envelope.peer)) else {
            return self.listen(links, index);
        };
        let station = &mut self.stations[index];
        (station.rank, station.number, station.ticket) = (rank, envelope.tag.low(), None);
        (station.request.length, station.reply.length) = (envelope.length, 0);
        self.occupied.push(index);
        Ok(())
    }

    /// Says whether anything happened.
    #[inline]
    pub fn serve(&mut self, links: &mut Links, mover: &mut Mover) -> Result<bool> {
        let (mut busy, mut place) = (false, 0);
        while let Some(&index) = self.occupied.get(place) {
            let station = &mut self.stations[index];
            // A short request can complete before a long one that was sent first.
            if station.ticket.is_none() && station.number == self.expected[station.rank] {
                self.expected[station.rank] += 1;
                station.refused = !station.carry_out(mover)?;
                (station.ticket, busy) = (Some(mover.ticket()?), true);
            }
            let orphaned = station.ticket.is_none() && links.is_lost(station.rank);
            if !orphaned && station.ticket.is_none_or(|ticket| ticket > mover.passed()) {
                place += 1;
                continue;
            }
            self.occupied.remove(place);
            busy = true;
            let (peer, tag) =
                (links.peers[station.rank], wire::reply(station.number, station.refused));
            let (reply, step) =
                (station.reply.span(station.reply.length), Step::ReplySent.of(index));
            // SAFETY: the station is unused until the send completes, and outlives the engine.
            let sent =
                unsafe { links.engine.send(peer, tag, reply.into(), SendMode::Standard, step) };
            if !matches!(sent, Ok(Some(_))) {
                self.listen(links, index)?;
            }
        }
        Ok(busy)
    }
}

impl Station {
    /// `false` if it stopped at a record that is wrong.
    fn carry_out(&mut self, mover: &mut Mover) -> Result<bool> {
        let Self { request, reply, .. } = self;
        let mut next = 0;
        while next + RECORD_BYTES <= request.length {
            let (record, body) = (request.read::<Record>(next), next + RECORD_BYTES);
            let (offset, length) = (record.offset as usize, record.length as usize);
            next = body + record.payload_bytes();
            let place =
                mover.find(record.window, offset, length).filter(|_| next <= request.length);
            let Some(place) = place else { return Ok(false) };
            let (payload, form) = (request.at(body, next - body), record.form);
            match record.kind {
                kind::WORDS if (offset | length) % 8 == 0 => {
                    // SAFETY: the frames are left alone until the ticket has passed.
                    unsafe { mover.write_words(place, payload) }?
                }
                // SAFETY: as above.
                kind::PUT => unsafe { mover.write(place, payload) }?,
                kind::GET if length <= reply.room() => {
                    // SAFETY: as above.
                    unsafe { mover.read(reply.extend(length), place) }?
                }
                kind::ATOMIC
                    if length == form.width() && offset % length == 0 && reply.room() >= 8 =>
                {
                    let [value, expected] = request.read(body);
                    let earlier = mover.atomic(place, form, value, expected)?;
                    if form.fetches() {
                        reply.push(earlier);
                    }
                }
                kind::SIGNAL_ADD | kind::SIGNAL_SET if length == 8 => {
                    let (cell, adds) =
                        (offset / size_of::<Cell>(), record.kind == kind::SIGNAL_ADD);
                    if !mover.update_cell(cell, adds, request.read(body))? {
                        return Ok(false);
                    }
                }
                _ => return Ok(false),
            }
        }
        Ok(next == request.length)
    }
}
