//! The requests that this rank has in the making or on their way, from a fixed pool.
//!
//! A batch holds one context's operations for one rank. A rank's batches leave in the order in which
//! they were opened.

use std::ops::{Index, IndexMut};

use halyard::raw::{Completion, MatchedQueue, SendMode};
use halyard::{Outcome, Result};

use super::Links;
use super::mover::Mover;
use super::wire::{self, FRAME_BYTES, Frame, Step};
use crate::Status;

pub const BATCHES: usize = 64;
/// A rank that has stopped can hold only this many.
const BATCHES_PER_RANK: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Open,
    /// Its sources are being copied into the request, until the ticket passes.
    Gathering(u64),
    /// The engine has this many of its two operations pending.
    Travelling(u8),
    /// What it fetched is being copied out of the reply, until the ticket passes.
    Landing(u64),
}

/// Where some fetched bytes go.
pub struct Landing {
    pub window: u8,
    pub offset: usize,
    pub length: usize,
}

pub struct Batch {
    pub request: Frame,
    /// Its length is what the request will fetch.
    pub reply: Frame,
    pub landings: Vec<Landing>,
    pub reads_gpu: bool,
    /// Where the request's last record is, if that holds words and more may join it.
    pub words_at: Option<usize>,
    pub context: usize,
    /// The position in the ring of its first operation.
    pub first: u64,
    pub rank: usize,
    pub failure: Option<Status>,
    stage: Stage,
}

impl Batch {
    pub fn borrows_sources(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Gathering(_))
    }
}

#[derive(Clone, Default)]
struct Destination {
    open: Option<usize>,
    live: usize,
    sent: u64,
    /// That of the latest batch, which the next must not overtake.
    ticket: u64,
}

pub struct Batches {
    all: Vec<Batch>,
    free: Vec<usize>,
    /// Oldest first.
    live: Vec<usize>,
    destinations: Vec<Destination>,
}

impl Batches {
    pub fn new(ranks: usize, mut frame: impl FnMut() -> Frame) -> Self {
        let batch = |_| Batch {
            request: frame(),
            reply: frame(),
            landings: Vec::new(),
            reads_gpu: false,
            words_at: None,
            context: 0,
            first: 0,
            rank: 0,
            failure: None,
            stage: Stage::Open,
        };
        let (all, free) = ((0..BATCHES).map(batch).collect(), (0..BATCHES).collect());
        Self { all, free, live: Vec::new(), destinations: vec![Destination::default(); ranks] }
    }

    pub fn live(&self) -> impl Iterator<Item = &Batch> {
        self.live.iter().map(|&index| &self.all[index])
    }

    /// The open batch to `rank`, if it has room for `bytes` in both frames.
    #[inline]
    pub fn with_room(&self, rank: usize, bytes: usize) -> Option<usize> {
        let fits = |batch: &Batch| batch.request.room().min(batch.reply.room()) >= bytes;
        self.destinations[rank].open.filter(|&index| fits(&self.all[index]))
    }

    /// Seals the open batch to `rank` and opens another, unless too many are live.
    pub fn open(
        &mut self,
        mover: &mut Mover,
        rank: usize,
        (context, first): (usize, u64),
    ) -> Result<Option<usize>> {
        self.seal(mover, rank)?;
        let destination = &mut self.destinations[rank];
        destination.open = (destination.live < BATCHES_PER_RANK).then(|| self.free.pop()).flatten();
        if let Some(index) = destination.open {
            destination.live += 1;
            self.live.push(index);
            let batch = &mut self.all[index];
            (batch.rank, batch.context, batch.first, batch.stage) =
                (rank, context, first, Stage::Open);
            (batch.request.length, batch.reply.length) = (0, 0);
            (batch.reads_gpu, batch.words_at, batch.failure) = (false, None, None);
            batch.landings.clear();
        }
        Ok(destination.open)
    }

    fn seal(&mut self, mover: &mut Mover, rank: usize) -> Result<()> {
        let destination = &mut self.destinations[rank];
        if let Some(batch) = destination.open.take().map(|index| &mut self.all[index]) {
            if batch.reads_gpu {
                destination.ticket = mover.ticket()?;
            }
            batch.stage = Stage::Gathering(destination.ticket);
        }
        Ok(())
    }

    pub fn seal_all(&mut self, mover: &mut Mover) -> Result<()> {
        (0..self.live.len()).try_for_each(|place| self.seal(mover, self.all[self.live[place]].rank))
    }

    /// Keeps later words out of the records that are there.
    pub fn fence(&mut self) {
        self.live.iter().for_each(|&index| self.all[index].words_at = None);
    }

    /// Takes the end of a batch's send or receive.
    pub fn on_completion(&mut self, index: usize, step: Step, end: Completion) {
        let batch = &mut self.all[index];
        let expected = if let Step::ReplyReceived = step { &batch.reply } else { &batch.request };
        batch.failure = batch.failure.or(match end.outcome {
            Outcome::Done if wire::is_refusal(end.envelope.tag) => Some(Status::Invalid),
            Outcome::Done if end.envelope.length == expected.length => None,
            Outcome::Failed(_) => Some(Status::PeerLost),
            _ => Some(Status::Failed),
        });
        if let Stage::Travelling(pending) = &mut batch.stage {
            *pending -= 1;
        }
    }

    /// Moves each batch on as far as it can go, and shows `finish` those that end. Says whether any
    /// moved.
    #[inline]
    pub fn advance(
        &mut self,
        links: &mut Links,
        mover: &mut Mover,
        mut finish: impl FnMut(&Batch),
    ) -> Result<bool> {
        // Read once, or a later batch could find its ticket passed when an earlier one had not.
        let (passed, mut moved, mut place) = (mover.passed(), false, 0);
        while let Some(&index) = self.live.get(place) {
            match self.all[index].stage {
                Stage::Gathering(ticket) if ticket <= passed => self.send(links, index),
                Stage::Travelling(0) => self.land(links, mover, index)?,
                Stage::Landing(ticket) if ticket <= passed => {
                    finish(&self.all[index]);
                    self.destinations[self.all[index].rank].live -= 1;
                    self.free.push(self.live.remove(place));
                }
                _ => {
                    place += 1;
                    continue;
                }
            }
            moved = true;
        }
        Ok(moved)
    }

    fn send(&mut self, links: &mut Links, index: usize) {
        let batch = &mut self.all[index];
        let (peer, sent) = (links.peers[batch.rank], &mut self.destinations[batch.rank].sent);
        let number = std::mem::replace(sent, *sent + 1);
        let (request, reply) =
            (batch.request.span(batch.request.length), batch.reply.span(FRAME_BYTES));
        let (engine, mut pending) = (&mut links.engine, 0);
        let (tag, step) = (wire::request(number), Step::RequestSent.of(index));
        // SAFETY: the batch is left alone until both complete, and outlives the engine.
        let posted = unsafe {
            engine.send(peer, tag, request.into(), SendMode::Standard, step).and_then(|send| {
                pending += u8::from(send.is_some());
                let step = Step::ReplyReceived.of(index);
                engine.receive(wire::reply_to(number, peer), reply.into(), step)
            })
        };
        batch.failure = posted.is_err().then_some(Status::PeerLost);
        batch.stage = Stage::Travelling(pending + u8::from(posted.is_ok()));
    }

    fn land(&mut self, links: &mut Links, mover: &mut Mover, index: usize) -> Result<()> {
        let batch = &mut self.all[index];
        if batch.failure == Some(Status::PeerLost) {
            links.lose(batch.rank, Some(mover))?;
        }
        let mut at = 0;
        for &Landing { window, offset, length } in &batch.landings {
            match mover.find(window, offset, length).filter(|_| batch.failure.is_none()) {
                // SAFETY: the batch is left alone until the ticket has passed.
                Some(place) => unsafe { mover.write(place, batch.reply.at(at, length)) }?,
                None => batch.failure = batch.failure.or(Some(Status::Invalid)),
            }
            at += length.next_multiple_of(8);
        }
        batch.stage = Stage::Landing(if at == 0 { 0 } else { mover.ticket()? });
        Ok(())
    }
}

impl Index<usize> for Batches {
    type Output = Batch;

    fn index(&self, index: usize) -> &Batch {
        &self.all[index]
    }
}

impl IndexMut<usize> for Batches {
    fn index_mut(&mut self, index: usize) -> &mut Batch {
        &mut self.all[index]
    }
}
