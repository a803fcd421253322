//! Waiting on plain memory, whose writer wakes nobody, so that every sleep is timed.

use std::thread;
use std::time::Duration;

use crate::wait::{Pace, Pacer};

const SPIN_TIME: Duration = Duration::from_millis(2);
const FIRST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// The pauses of one wait: spins and yields as a [`Pacer`] advises, then sleeps that grow to a
/// millisecond.
#[derive(Debug)]
pub struct Pause {
    pacer: Pacer,
    sleep: Duration,
}

impl Default for Pause {
    #[inline]
    fn default() -> Self {
        Self { pacer: Pacer::new(SPIN_TIME), sleep: FIRST_SLEEP }
    }
}

impl Pause {
    /// Pauses once. Says whether it slept: by then a look at a clock or a peer costs nothing.
    #[inline]
    pub fn once(&mut self) -> bool {
        if self.pacer.idle() != Pace::Sleep {
            return false;
        }
        thread::sleep(self.sleep);
        self.sleep = (self.sleep * 5 / 4).min(LONGEST_SLEEP);
        true
    }
}
