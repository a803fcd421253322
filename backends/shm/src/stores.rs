//! Copies payloads into a peer's ring, in the way that is fastest from where the two now run.
//!
//! An ordinary store must first take its line out of the receiver's cache. Between cores that
//! share no cache, some processors do that ten times more slowly than they stream through memory.
//! Processes move, and a virtual machine hides where to, so the distance is measured now and then.
//! Where ordinary stores are used, idle polls take the next lines ahead of time.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use halyard_hal::{Payload, cpu};

use crate::ring::FEW_LINES;

/// A line that takes this long to come from the peer comes from beyond our last cache.
const FAR: Duration = Duration::from_nanos(70);
/// Bytes written between two trials, or 64 payloads. They are closer while the answer is in doubt.
const TRIAL_EVERY: usize = 256 << 10;

/// The longest payload that goes faster in a cell than by streaming stores, to a peer that is far.
const FAR_CELL_LIMIT: usize = 2 << 10;

/// See [`Reach::min_piece`](halyard_hal::Reach::min_piece). A string copy is slow to start and to
/// end, so where those are the rule, overlapping two short ones loses.
pub fn min_piece() -> usize {
    if cpu::copies_by_strings() { 16 << 10 } else { 8 << 10 }
}

/// The most that is taken ahead of time. A string copy needs no such help.
fn max_ahead() -> usize {
    if cpu::copies_by_strings() { 2 << 10 } else { 16 << 10 }
}

pub struct Stores {
    streaming: bool,
    /// Whether the last trial spoke against `streaming`. It takes two in a row to change it.
    doubted: bool,
    until_trial: usize,
    /// Bytes ahead of the ring's cursor whose lines we have asked for.
    taken: usize,
    /// How far ahead to take them: as much as was last written between two idle polls.
    wanted: usize,
    written: usize,
}

impl Default for Stores {
    fn default() -> Self {
        let until_trial = TRIAL_EVERY / 8;
        Self { streaming: false, doubted: false, until_trial, taken: 0, wanted: 0, written: 0 }
    }
}

impl Stores {
    /// # Safety
    /// `to` starts on a cache line, and is writable for the payload's length.
    #[inline]
    pub unsafe fn copy(&mut self, payload: Payload<'_>, to: *mut u8) {
        let (from, length) = (payload.address(), payload.len());
        let lines = length.next_multiple_of(cpu::LINE);
        self.taken = self.taken.saturating_sub(lines);
        let long = length > FEW_LINES;
        if long {
            self.count_towards_trial(length);
        }
        // SAFETY: the caller's promise.
        unsafe {
            if long && self.streaming {
                self.wanted = 0;
                cpu::copy_streaming(from, to, length);
            } else {
                self.written = self.written.saturating_add(lines);
                cpu::copy(from, to, length);
            }
        }
    }

    /// Whether a payload of this length is best put in a cell. A few lines are not, since the receiver
    /// fetches those from the ring before it knows of them.
    #[inline]
    pub fn suits_a_cell(&self, length: usize) -> bool {
        length > FEW_LINES && (!self.streaming || length <= FAR_CELL_LIMIT)
    }

    /// # Safety
    /// `to` is writable for the payload's length.
    #[inline]
    pub unsafe fn copy_to_cell(&mut self, payload: Payload<'_>, to: *mut u8) {
        self.count_towards_trial(payload.len());
        self.wanted = 0;
        // SAFETY: the caller's promise.
        unsafe { cpu::copy(payload.address(), to, payload.len()) };
    }

    #[inline]
    fn count_towards_trial(&mut self, length: usize) {
        self.until_trial = self.until_trial.saturating_sub(length.max(TRIAL_EVERY / 64));
    }

    /// Whether a payload was written since the last idle poll.
    #[inline]
    pub fn is_in_a_burst(&self) -> bool {
        self.written > 0
    }

    /// At an idle poll: how far ahead of the cursor the next line to take lies, if any.
    #[inline]
    pub fn next_to_take(&mut self) -> Option<usize> {
        if self.written > 0 {
            let written = std::mem::take(&mut self.written);
            self.wanted = if written <= max_ahead() { written } else { 0 };
        }
        let offset = self.taken;
        (offset < self.wanted).then(|| {
            self.taken += cpu::LINE;
            offset
        })
    }

    #[inline]
    pub fn trial_is_due(&self) -> bool {
        self.until_trial == 0
    }

    /// Times `read`, which loads a word of the peer's and says whether the peer had changed it.
    /// If not, the line was still in our cache and tells nothing.
    #[cold]
    pub fn hold_trial(&mut self, read: impl FnOnce() -> bool) {
        self.until_trial = TRIAL_EVERY / 8;
        if !cpu::streams_past_distant_caches() {
            self.until_trial = usize::MAX;
            return;
        }
        // Our own stores drain first. The first reading brings the clock's code in, and the next
        // two give its cost.
        fence(SeqCst);
        let (_, before, start, fresh, end) =
            (Instant::now(), Instant::now(), Instant::now(), read(), Instant::now());
        if !fresh {
            return;
        }
        let far = end - start > start - before + FAR;
        if far == self.streaming || self.doubted {
            (self.streaming, self.doubted, self.until_trial) = (far, false, TRIAL_EVERY);
        } else {
            self.doubted = true;
        }
    }
}
