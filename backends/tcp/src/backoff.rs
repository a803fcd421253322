//! Decides which polls are worth a system call, so that quiet TCP peers cost shm traffic little.

use nix::time::ClockId;

/// Empty polls before any is skipped. They cover a round trip on a fast network.
const EAGER_POLLS: u32 = 256;
const MOST_SKIPPED: u32 = 64;

#[derive(Default)]
pub struct Backoff {
    empty: u32,
    to_skip: u32,
    tick: i64,
}

/// A clock that costs two loads, and changes every few milliseconds.
#[inline]
fn tick() -> i64 {
    ClockId::CLOCK_MONOTONIC_COARSE.now().map_or(0, |time| time.tv_nsec())
}

impl Backoff {
    /// Whether to skip this poll. A program that polls seldom never has one skipped.
    #[inline]
    pub fn skips(&mut self) -> bool {
        let skips = self.to_skip > 0 && self.tick == tick();
        self.to_skip -= u32::from(skips);
        skips
    }

    /// Notes a poll that found nothing.
    #[inline]
    pub fn lengthen(&mut self) {
        self.empty = self.empty.saturating_add(1);
        self.to_skip = self.empty.saturating_sub(EAGER_POLLS).min(MOST_SKIPPED);
        if self.to_skip > 0 {
            self.tick = tick();
        }
    }

    /// Notes traffic, which makes more likely.
    #[inline]
    pub fn reset(&mut self) {
        (self.empty, self.to_skip) = (0, 0);
    }

    /// Makes the next poll a real one.
    pub fn interrupt(&mut self) {
        self.to_skip = 0;
    }
}
