//! Chooses, for each peer, how to store long payloads into its ring.
//!
//! An ordinary store must first take each line from the receiver's cache. Between cores that share
//! no cache that can be ten times slower than streaming through memory, and processes move, so
//! both ways are timed as they are used.

use halyard_hal::{Payload, cpu};

/// One copy in this many takes the way that is losing, to see if it still is.
const TRY_OTHER_EVERY: u32 = 64;

#[derive(Default)]
pub struct Stores {
    /// Recent ticks per KiB: of cached stores, then of streaming ones.
    cost: [u64; 2],
    copies: u32,
}

impl Stores {
    /// Shorter payloads are stored in the ordinary way, with no clock read.
    pub const WORTH_CHOOSING: usize = 2048;

    /// # Safety
    /// `to` is aligned to a cache line, and writable for the payload's length.
    pub unsafe fn copy(&mut self, payload: Payload<'_>, to: *mut u8) {
        self.copies = self.copies.wrapping_add(1);
        // Streaming must win clearly, since it leaves the receiver to read from memory.
        let streaming_wins = self.cost[1] * 3 < self.cost[0] * 2;
        let streaming = streaming_wins != self.copies.is_multiple_of(TRY_OTHER_EVERY);
        let start = cpu::ticks();
        // SAFETY: the caller's promise.
        unsafe {
            if streaming {
                cpu::copy_streaming(payload.address(), to, payload.len());
            } else {
                cpu::copy(payload.address(), to, payload.len());
            }
        }
        let seen = u64::from(cpu::ticks().wrapping_sub(start) as u32) * 1024 / payload.len() as u64;
        let cost = &mut self.cost[usize::from(streaming)];
        // A page fault or an interrupt may raise the estimate only a little.
        *cost = if *cost == 0 { seen } else { (*cost + seen.min(*cost * 2)).div_ceil(2) };
    }
}
