//! Chooses, for each peer, how to store payloads into its ring.
//!
//! An ordinary store must first take its line out of the receiver's cache, and some processors do
//! that one line at a time: between distant cores it is ten times slower than streaming through
//! memory. So idle polls take the next lines ahead of time, and for lines that were not taken, both
//! ways are timed now and then. Processes move, so the answer does not stay put.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use halyard_hal::{Payload, cpu};

/// Shorter payloads are always stored in the ordinary way, and read no clock.
const WORTH_STREAMING: usize = 512;
/// From this length on, the fixed cost of streaming no longer matters.
const LONG: usize = 4 << 10;
/// The most that is timed of one payload.
const SAMPLE: usize = 8 << 10;
/// The most that is taken ahead of time.
const MAX_AHEAD: usize = 16 << 10;

#[derive(Default)]
pub struct Stores {
    /// Bytes ahead of the ring's cursor whose lines we have asked for.
    taken: usize,
    /// How far ahead to take them: as much as was last written between two idle polls.
    wanted: usize,
    written: usize,
    /// For payloads below [`LONG`], and for the rest.
    trials: [Trial; 2],
}

#[derive(Default)]
struct Trial {
    /// Recent ticks per KiB: of ordinary stores, then of streaming ones.
    cost: [u64; 2],
    streaming: bool,
    /// Copies until both ways have been timed again.
    countdown: u64,
}

impl Stores {
    /// # Safety
    /// `to` is aligned to a cache line, and writable for the payload's length.
    #[inline]
    pub unsafe fn copy(&mut self, payload: Payload<'_>, to: *mut u8) {
        let lines = payload.len().next_multiple_of(cpu::LINE);
        let ours = payload.len() < WORTH_STREAMING || self.taken >= lines;
        self.taken = self.taken.saturating_sub(lines);
        self.written = self.written.saturating_add(lines);
        // SAFETY: the caller's promise.
        unsafe {
            if ours {
                store(false, payload, to);
            } else {
                self.trials[usize::from(payload.len() >= LONG)].copy(payload, to);
            }
        }
    }

    /// At an idle poll: how far ahead of the cursor the next line to take lies, if any.
    #[inline]
    pub fn next_to_take(&mut self) -> Option<usize> {
        if self.written > 0 {
            let written = std::mem::take(&mut self.written);
            self.wanted = if written <= MAX_AHEAD { written } else { 0 };
        }
        let offset = self.taken;
        (offset < self.wanted).then(|| {
            self.taken += cpu::LINE;
            offset
        })
    }
}

impl Trial {
    /// # Safety
    /// As for [`Stores::copy`].
    #[inline]
    unsafe fn copy(&mut self, payload: Payload<'_>, to: *mut u8) {
        let timed = if self.countdown < 2 { payload.take(SAMPLE) } else { payload.take(0) };
        // SAFETY: the caller's promise, and a rest starts on a line since `SAMPLE` does.
        unsafe {
            if !timed.is_empty() {
                self.time(self.countdown == 0, timed, to);
            }
            if timed.len() < payload.len() {
                store(self.streaming, payload.skip(timed.len()), to.add(timed.len()));
            }
        }
        self.countdown -= 1;
    }

    /// # Safety
    /// As for [`Stores::copy`].
    #[cold]
    unsafe fn time(&mut self, streaming: bool, payload: Payload<'_>, to: *mut u8) {
        // The fences keep stores that are merely buffered out of, and then inside, the timing.
        fence(SeqCst);
        let start = cpu::ticks();
        // SAFETY: the caller's promise.
        unsafe { store(streaming, payload, to) };
        fence(SeqCst);
        let seen =
            u64::from(cpu::ticks().wrapping_sub(start) as u32) * 1024 / payload.len() as u64 + 1;
        let cost = &mut self.cost[usize::from(streaming)];
        // A page fault or an interrupt may raise the estimate only so far.
        *cost = if *cost == 0 { seen } else { seen.min(*cost * 2) };
        if streaming {
            let [ordinary, streamed] = self.cost;
            // Streaming must win clearly, since it leaves the receiver to read from memory.
            self.streaming = streamed * 3 < ordinary * 2;
            // The further behind the loser is, the more it costs to try it.
            self.countdown = (32 * ordinary.max(streamed) / ordinary.min(streamed).max(1)).min(256);
            if ordinary == 0 {
                self.countdown = 2;
            }
        }
    }
}

/// # Safety
/// As for [`Stores::copy`].
#[inline(always)]
unsafe fn store(streaming: bool, payload: Payload<'_>, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        if streaming {
            cpu::copy_streaming(payload.address(), to, payload.len());
        } else {
            cpu::copy(payload.address(), to, payload.len());
        }
    }
}
