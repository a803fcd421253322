//! Waiting on plain memory, whose writer wakes nobody.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

const MAX_SPINS: u32 = 1024;
const MIN_SPINS: u32 = 2;
/// A yield that takes longer than this gave the core to another thread.
const LONE_YIELD: Duration = Duration::from_nanos(1500);
const YIELD_FOR: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

thread_local! {
    /// Shrinks while this thread shares its core, where spinning only delays the writer.
    static SPINS: Cell<u32> = const { Cell::new(MAX_SPINS) };
}

/// The pauses of one wait: spins, then yields, then sleeps of up to a millisecond.
///
/// A thread whose yields show that it shares its core all but stops spinning.
#[derive(Debug, Default)]
pub struct Pause {
    spins: u32,
    yielding_since: Option<Instant>,
}

impl Pause {
    /// Pauses once. Says whether it slept: by then a look at a clock or a peer costs nothing.
    #[inline]
    pub fn once(&mut self) -> bool {
        if self.yielding_since.is_none() && self.spins < SPINS.get() {
            self.spins += 1;
            hint::spin_loop();
            return false;
        }
        self.give_way()
    }

    #[cold]
    fn give_way(&mut self) -> bool {
        let now = Instant::now();
        let waited = now - *self.yielding_since.get_or_insert(now);
        if waited > YIELD_FOR {
            // A sleep adds at most an eighth to the wait so far.
            thread::sleep((waited / 8).min(LONGEST_SLEEP));
            return true;
        }
        thread::yield_now();
        let spins = if now.elapsed() > LONE_YIELD { SPINS.get() / 4 } else { SPINS.get() * 2 };
        SPINS.set(spins.clamp(MIN_SPINS, MAX_SPINS));
        false
    }
}
