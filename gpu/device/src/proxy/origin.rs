//! Turns the slots that this rank's kernels write into requests, and tells kernels how far those are.
//!
//! An operation is taken from its ring only when it is wholly in batches, and those know the position
//! of their first. So all that lies before both the cursor and every live batch is complete.

use std::collections::VecDeque;
use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use halyard::Result;

use super::Links;
use super::batches::{Batch, Batches, Landing};
use super::mover::Mover;
use super::ring::{Ring, Slot, command};
use super::wire::{Form, RECORD_BYTES, Record, kind};
use crate::Status;

/// The most slots taken from one ring before the others, and peers, get a turn.
const SWEEP: u64 = 1024;
/// How often to look for the operation that a kernel has said will follow: a few microseconds.
const LOOKS_FOR_MORE: u32 = 64;
/// Room for any record with a short payload.
const SHORT: usize = RECORD_BYTES + 16;
/// A long transfer is not cut into pieces below this.
const LEAST_PIECE: usize = 4096;

/// A counter that is to rise when the operations before `position` are done with local memory.
struct Count {
    position: u64,
    counter: usize,
    /// The rank from which the operation fetches, if it does.
    fetches_from: Option<usize>,
}

struct Context {
    index: usize,
    ring: Ring,
    /// The bytes of the transfer at the cursor that are in batches already.
    begun: usize,
    /// Whether the latest operation fetches.
    fetching: bool,
    counts: VecDeque<Count>,
    /// Whether `released` and `completed` may have moved.
    stirred: bool,
}

pub struct Origin {
    contexts: Vec<Context>,
    pub batches: Batches,
}

impl Origin {
    pub fn new(rings: impl Iterator<Item = Ring>, batches: Batches) -> Self {
        let context = |(index, ring)| Context {
            index,
            ring,
            begun: 0,
            fetching: false,
            counts: VecDeque::new(),
            stirred: false,
        };
        Self { contexts: rings.enumerate().map(context).collect(), batches }
    }

    /// Says whether anything happened.
    #[inline]
    pub fn turn(&mut self, links: &mut Links, mover: &mut Mover) -> Result<bool> {
        let (mut busy, mut starved) = (false, None);
        for (place, context) in self.contexts.iter_mut().enumerate() {
            if context.ring.peek(0).is_some() {
                let took = context.sweep(&mut self.batches, mover)?;
                (busy, starved) = (busy | took, starved.or((!took).then_some(place)));
            } else if context.ring.cursor < context.ring.abandoned_below {
                context.ring.skip_abandoned();
                context.ring.free_taken();
                context.stirred = true;
            }
        }
        // Contexts take turns to be first at the batches that come free.
        if busy && starved.is_some() {
            self.contexts.rotate_left(1);
        }
        let contexts = &mut self.contexts;
        let moved = self.batches.advance(links, mover, |batch| {
            let context = contexts.iter().find(|context| context.index == batch.context);
            if let (Some(status), Some(context)) = (batch.failure, context) {
                context.ring.fail(status, Some(batch.rank));
            }
        })?;
        for context in &mut self.contexts {
            if std::mem::take(&mut context.stirred) || moved {
                context.report(&self.batches, links, mover)?;
            }
        }
        Ok(busy || moved)
    }

    pub fn is_drained(&self) -> bool {
        self.batches.live().next().is_none()
            && self.contexts.iter().all(|context| context.ring.peek(0).is_none())
    }

    /// Forgets a context's failure, now that kernels have ended with `reserved` slots taken. Says
    /// whether all are complete.
    pub fn recover(&mut self, index: usize, reserved: u64) -> bool {
        let mut found = self.contexts.iter_mut().filter(|context| context.index == index);
        found.all(|Context { ring, .. }| {
            ring.abandoned_below = reserved;
            ring.progress().failure.store(0, Release);
            ring.progress().completed.load(Relaxed) >= reserved
        })
    }

    /// Ends every wait for the proxy, present and future, with a failure.
    pub fn give_up(&self) {
        for Context { ring, .. } in &self.contexts {
            ring.fail(Status::Failed, None);
            let progress = ring.progress();
            for mark in [&progress.consumed, &progress.released, &progress.completed] {
                mark.store(u64::MAX / 2, Release);
            }
        }
    }
}

impl Context {
    /// Says whether it took anything.
    fn sweep(&mut self, batches: &mut Batches, mover: &mut Mover) -> Result<bool> {
        let (start, mut looks) = ((self.ring.cursor, self.begun), 0);
        while self.ring.cursor < start.0 + SWEEP {
            match self.ring.peek(0) {
                Some(slot) => match self.take(slot, batches, mover)? {
                    0 => break,
                    taken => {
                        self.ring.cursor += taken;
                        looks = if slot.more() { LOOKS_FOR_MORE } else { 0 };
                    }
                },
                None if looks == 0 => break,
                None => {
                    looks -= 1;
                    spin_loop();
                }
            }
        }
        if start == (self.ring.cursor, self.begun) {
            return batches.seal_all(mover).map(|()| false);
        }
        self.ring.free_taken();
        self.stirred = true;
        batches.seal_all(mover).map(|()| true)
    }

    /// Returns how many slots the operation has, or 0 if it must wait.
    #[inline]
    fn take(&mut self, slot: Slot, batches: &mut Batches, mover: &mut Mover) -> Result<u64> {
        let (command, rank) = (slot.command(), slot.rank());
        match command {
            command::FENCE => batches.fence(),
            command::COUNT => self.counts.push_back(Count {
                position: self.ring.cursor,
                counter: slot.offset(),
                fetches_from: self.fetching.then_some(rank),
            }),
            _ if rank >= mover.plan.ranks => self.ring.fail(Status::Invalid, Some(rank)),
            command::PUT | command::GET | command::ATOMIC => {
                let Some(detail) = self.ring.peek(1) else { return Ok(0) };
                let done = match command {
                    command::ATOMIC => self.atomic(slot, detail, batches, mover)?,
                    _ => self.transfer(slot, detail, batches, mover)?,
                };
                return Ok(if done { 2 } else { 0 });
            }
            _ => {
                let Some(batch) = self.room(rank, SHORT, batches, mover)? else { return Ok(0) };
                self.fetching = false;
                match command {
                    command::STORE_8 => store_word(batch, slot),
                    command::SIGNAL_ADD => append(batch, slot, kind::SIGNAL_ADD, 8),
                    command::SIGNAL_SET => append(batch, slot, kind::SIGNAL_SET, 8),
                    _ => append(batch, slot, kind::PUT, 1 << ((command - command::STORE_1) & 3)),
                }
                batch.request.push(slot.value);
            }
        }
        Ok(1)
    }

    #[inline]
    fn room<'a>(
        &self,
        rank: usize,
        bytes: usize,
        batches: &'a mut Batches,
        mover: &mut Mover,
    ) -> Result<Option<&'a mut Batch>> {
        let index = match batches.with_room(rank, bytes) {
            None => batches.open(mover, rank, (self.index, self.ring.cursor))?,
            found => found,
        };
        Ok(index.map(|index| &mut batches[index]))
    }

    fn atomic(
        &mut self,
        slot: Slot,
        detail: Slot,
        batches: &mut Batches,
        mover: &mut Mover,
    ) -> Result<bool> {
        let Some(batch) = self.room(slot.rank(), SHORT, batches, mover)? else { return Ok(false) };
        let form = Form(detail.rank() as u16);
        batch.words_at = None;
        batch.request.push(Record { form, ..record(slot, kind::ATOMIC, form.width()) });
        batch.request.push([slot.value, detail.value]);
        self.fetching = form.fetches();
        if self.fetching {
            fetch(batch, detail, 0, form.width());
        }
        Ok(true)
    }

    /// Puts as much of a put or get into batches as there is room for. Says whether that was all.
    fn transfer(
        &mut self,
        slot: Slot,
        local: Slot,
        batches: &mut Batches,
        mover: &mut Mover,
    ) -> Result<bool> {
        self.fetching = slot.command() == command::GET;
        while self.begun < slot.value as usize {
            let left = slot.value as usize - self.begun;
            let Some(rest) = mover.find(local.window(), local.offset() + self.begun, left) else {
                self.ring.fail(Status::Invalid, None);
                break;
            };
            let least = RECORD_BYTES + left.min(LEAST_PIECE).next_multiple_of(8);
            let Some(batch) = self.room(slot.rank(), least, batches, mover)? else {
                return Ok(false);
            };
            let room = if self.fetching {
                batch.reply.room()
            } else {
                batch.request.room() - RECORD_BYTES
            };
            let (length, offset) = (left.min(room), (slot.offset() + self.begun) as u64);
            let kind = if self.fetching { kind::GET } else { kind::PUT };
            batch.words_at = None;
            batch.request.push(Record { offset, ..record(slot, kind, length) });
            if self.fetching {
                fetch(batch, local, self.begun, length);
            } else {
                batch.reads_gpu |= rest.in_gpu;
                let piece = crate::memory::Extent { length, ..rest };
                // SAFETY: the batch waits for the ticket before it leaves.
                unsafe { mover.read(batch.request.extend(length), piece) }?;
            }
            self.begun += length;
        }
        self.begun = 0;
        Ok(true)
    }

    fn report(&mut self, batches: &Batches, links: &Links, mover: &mut Mover) -> Result<()> {
        let (mut released, mut completed) = (self.ring.cursor, self.ring.cursor);
        for batch in batches.live().filter(|batch| batch.context == self.index) {
            completed = completed.min(batch.first);
            if batch.borrows_sources() {
                released = released.min(batch.first);
            }
        }
        let due = |count: &mut Count| {
            count.position <= if count.fetches_from.is_some() { completed } else { released }
        };
        let mut counted = false;
        while let Some(Count { counter, fetches_from, .. }) = self.counts.pop_front_if(due) {
            // A counter that rose would say that the bytes had come.
            if !fetches_from.is_some_and(|rank| links.is_lost(rank)) {
                counted |= mover.update_cell(mover.plan.signals + counter, true, 1)?;
            }
        }
        if counted {
            mover.ticket()?;
        }
        let publish = |mark: &AtomicU64, value| {
            if mark.load(Relaxed) < value {
                mark.store(value, Release);
            }
        };
        publish(&self.ring.progress().released, released);
        publish(&self.ring.progress().completed, completed);
        Ok(())
    }
}

#[inline]
fn record(slot: Slot, kind: u8, length: usize) -> Record {
    let (window, offset) = (slot.window(), slot.offset() as u64);
    Record { kind, window, form: Form::default(), length: length as u32, offset }
}

#[inline]
fn append(batch: &mut Batch, slot: Slot, kind: u8, length: usize) {
    batch.words_at = (kind == kind::WORDS).then_some(batch.request.length);
    batch.request.push(record(slot, kind, length));
}

/// Adjacent words share a record, which the target then writes to its GPU in one copy.
#[inline]
fn store_word(batch: &mut Batch, slot: Slot) {
    if let Some(at) = batch.words_at {
        let last = batch.request.read::<Record>(at);
        if (last.window, last.offset + u64::from(last.length))
            == (slot.window(), slot.offset() as u64)
        {
            return batch.request.write(at, Record { length: last.length + 8, ..last });
        }
    }
    append(batch, slot, kind::WORDS, 8);
}

fn fetch(batch: &mut Batch, local: Slot, skip: usize, length: usize) {
    batch.reply.extend(length);
    batch.landings.push(Landing { window: local.window(), offset: local.offset() + skip, length });
}
