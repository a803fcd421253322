//! What copies in one context need: a few streams, and a little pinned memory.
//!
//! A copier is never destroyed, only lent again. The program may destroy the context first, and
//! unpinning would wait for its kernels.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};

use halyard_hal::{Error, Payload, Result, Span};

use crate::stream::Event;
use crate::track::Track;
use crate::{Context, Gpu, HostMemory};

/// The pinned memory holds the tracks' words, then scratch space, then the ring.
const SCRATCH_AT: usize = 4 << 10;
const RING_AT: usize = 64 << 10;
const BYTES: usize = 2 << 20;
const RING: u64 = (BYTES - RING_AT) as u64;
/// Bytes that gather in the ring before they are worth a copy of their own.
const RUN: usize = 256 << 10;
/// The longest read whose bytes are cheaper to watch than a mark is to wait for.
const WATCHED: usize = 4 << 10;
/// From this length on, the driver uses a copy engine by itself.
const ENGINE_COPY: usize = 32 << 10;

/// Which way a track copies. Each has its own, so that they overlap, and so that a copy within the
/// GPU, which may wait for a kernel, holds up no other.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Way {
    Down,
    Up,
    Across,
    /// Every other piece of a long message takes these, to fill the pauses of the first two.
    DownToo,
    UpToo,
}

/// Bytes in the ring that no copy has taken yet. They end at the ring's head.
struct Run {
    to: u64,
    length: usize,
}

pub(crate) struct Copier {
    pub context: Context,
    pub context_id: u64,
    pub gpu: &'static Gpu,
    pub under_mps: bool,
    pub event: Event,
    /// Where copies to the GPU failed to start, and why.
    pub spoiled: Vec<(u64, Error)>,
    /// By [`Way`].
    tracks: [Track; 5],
    memory: HostMemory,
    filler: u32,
    /// Positions in the ring only grow. What lies between these two is in use.
    tail: u64,
    head: u64,
    run: Option<Run>,
    /// Each mark with the position up to which it frees the ring.
    flying: VecDeque<(u64, u64)>,
}

static IDLE: Mutex<Vec<Copier>> = Mutex::new(Vec::new());

impl Copier {
    pub fn borrow(context: Context, context_id: u64) -> Result<Self> {
        let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = idle.iter().position(|it| it.context_id == context_id) {
            return Ok(idle.swap_remove(index));
        }
        drop(idle);
        let (gpu, memory) = (context.gpu()?, HostMemory::new(context, BYTES)?);
        // SAFETY: each has a cache line of new memory, which lives as long as they do.
        let track = |way: Way| unsafe { Track::new(context, &memory, way as usize * 64) };
        Ok(Self {
            context,
            context_id,
            gpu,
            under_mps: gpu.under_mps(),
            event: Event::new(context)?,
            spoiled: Vec::new(),
            tracks: [
                track(Way::Down)?,
                track(Way::Up)?,
                track(Way::Across)?,
                track(Way::DownToo)?,
                track(Way::UpToo)?,
            ],
            memory,
            filler: RandomState::new().hash_one(0) as u32,
            tail: 0,
            head: 0,
            run: None,
            flying: VecDeque::new(),
        })
    }

    /// Waits for its copies, and keeps it for the next borrower.
    pub fn give_back(mut self) {
        self.run = None;
        self.spoiled.clear();
        for track in &mut self.tracks {
            _ = track.wait(track.last_mark(), || false);
        }
        IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(self);
    }

    pub fn track(&mut self, way: Way) -> &mut Track {
        &mut self.tracks[way as usize]
    }

    /// Copies from the GPU to any host memory, and waits for that.
    ///
    /// # Safety
    /// `from` is readable, and `into` has room for it.
    pub unsafe fn read(&mut self, from: Span, into: *mut u8) -> Result<()> {
        let (source, length) = (from.address() as u64, from.len());
        let track = &mut self.tracks[Way::Down as usize];
        if length > RING_AT - SCRATCH_AT {
            // SAFETY: the caller's promise.
            return unsafe { track.stream().copy_now(into as u64, source, length) };
        }
        let scratch = self.memory.address().wrapping_add(SCRATCH_AT);
        // SAFETY: the caller's promise, and the scratch space is long enough and otherwise unused.
        unsafe {
            if length <= WATCHED && (source as usize | length).is_multiple_of(4) {
                // An aligned word arrives whole. One that happens to equal the filler only makes
                // us wait for the stream, and the next read has another filler.
                self.filler = self.filler.wrapping_mul(1664525).wrapping_add(1013904223);
                let (words, filler, mut missing) = (scratch.cast::<u32>(), self.filler, length / 4);
                std::slice::from_raw_parts_mut(words, missing).fill(filler);
                track.stream().copy(scratch as u64, source, length)?;
                let mark = track.mark_silently();
                // From the far end, so as not to pull lines away from the GPU as it writes them.
                track.wait(mark, || {
                    while missing > 0 && words.add(missing - 1).read_volatile() != filler {
                        missing -= 1;
                    }
                    missing == 0
                })?;
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                track.confirm();
            } else {
                track.stream().copy(scratch as u64, source, length)?;
                let mark = track.mark();
                track.wait(mark, || false)?;
            }
            scratch.copy_to_nonoverlapping(into, length);
        }
        Ok(())
    }

    /// Starts a copy from pinned memory to the GPU, and gives its mark.
    ///
    /// # Safety
    /// Both ranges are valid, and otherwise unused, until the mark.
    pub unsafe fn upload(&mut self, way: Way, to: u64, from: *const u8, length: usize) -> u64 {
        let track = &mut self.tracks[way as usize];
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(mark) = track.store(to, from, length) {
                return mark;
            }
            let in_rows = !self.under_mps && length < ENGINE_COPY;
            if !(in_rows && track.copy_in_rows(to, from, length))
                && let Err(error) = track.stream().copy(to, from as u64, length)
            {
                self.spoiled.push((to, error));
            }
        }
        track.mark()
    }

    /// Takes bytes that are bound for the GPU. If the ring is full it waits for earlier ones, which
    /// need neither a peer nor a free multiprocessor.
    ///
    /// # Safety
    /// `to` has room for them until the mark of the next [`Copier::flush`].
    pub unsafe fn land(&mut self, mut to: u64, mut payload: Payload<'_>) {
        while !payload.is_empty() {
            let joins = |run: &Run| run.to + run.length as u64 == to && run.length < RUN;
            let at = (self.head % RING) as usize;
            if !self.run.as_ref().is_some_and(joins) || at == 0 {
                self.flush();
                // A new run starts on a cache line.
                self.head = self.head.next_multiple_of(64);
            }
            let at = (self.head % RING) as usize;
            let piece = payload.take(RUN.min(RING as usize - at));
            self.reclaim(to, self.head + piece.len() as u64);
            let room = Span::new(self.memory.address().wrapping_add(RING_AT + at), piece.len());
            // SAFETY: that part of the ring is free.
            unsafe { piece.copy_to_span(room) };
            self.run.get_or_insert(Run { to, length: 0 }).length += piece.len();
            self.head += piece.len() as u64;
            (to, payload) = (to + piece.len() as u64, payload.skip(piece.len()));
        }
    }

    /// Frees what the GPU has taken of the ring, and waits until the head may move to `end`.
    fn reclaim(&mut self, to: u64, end: u64) {
        let track = &mut self.tracks[Way::Up as usize];
        while end - self.tail > RING
            && let Some((mark, position)) = self.flying.pop_front()
        {
            if let Err(error) = track.wait(mark, || false) {
                self.spoiled.push((to, error));
            }
            self.tail = position;
        }
    }

    /// Starts the copy of what waits in the ring, and gives the last mark of [`Way::Up`].
    pub fn flush(&mut self) -> u64 {
        if let Some(Run { to, length }) = self.run.take() {
            let at = ((self.head - length as u64) % RING) as usize;
            // SAFETY: the promise of `land`'s caller, and `flying` keeps the ring's part.
            let mark = unsafe {
                self.upload(Way::Up, to, self.memory.address().add(RING_AT + at), length)
            };
            self.flying.push_back((mark, self.head));
        }
        self.track(Way::Up).last_mark()
    }
}
