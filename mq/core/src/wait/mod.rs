//! Waiting: poll, give way to other tasks if any want the core, then sleep.

mod pacer;
mod shared;
mod sleeper;

use std::time::{Duration, Instant};

pub use pacer::{Pace, Pacer};
pub use shared::Shared;
pub(crate) use sleeper::Sleeper;

/// When a wait gives up. An [`Instant`] or a [`Duration`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Limit);

#[derive(Clone, Copy, Debug)]
enum Limit {
    Never,
    At(Instant),
    /// Counted from the wait's first look at the clock, so that a short wait takes none.
    After(Duration),
}

impl Deadline {
    /// Wait for as long as it takes. The death of a peer still ends a wait that needs it.
    pub const NEVER: Self = Self(Limit::Never);

    /// Reads the clock, for a loop of the caller's own. A duration counts from the first call.
    pub fn has_passed(&mut self) -> bool {
        self.fix().is_some_and(|until| Instant::now() >= until)
    }

    /// The time at which it passes, fixed from now on.
    pub(crate) fn fix(&mut self) -> Option<Instant> {
        if let Limit::After(duration) = self.0 {
            self.0 = Instant::now().checked_add(duration).map_or(Limit::Never, Limit::At);
        }
        if let Limit::At(instant) = self.0 { Some(instant) } else { None }
    }
}

impl From<Instant> for Deadline {
    fn from(instant: Instant) -> Self {
        Self(Limit::At(instant))
    }
}

impl From<Duration> for Deadline {
    fn from(duration: Duration) -> Self {
        Self(Limit::After(duration))
    }
}

/// The time that one wait spends between its polls.
pub(crate) struct Wait<'a> {
    pacer: Pacer,
    deadline: &'a mut Deadline,
    busy_polls: u32,
}

impl<'a> Wait<'a> {
    /// Polls that find other work, between two looks at the clock.
    const BUSY_POLLS: u32 = 64;

    #[inline]
    pub fn new(spin_time: Duration, deadline: &'a mut Deadline) -> Self {
        Self { pacer: Pacer::new(spin_time), deadline, busy_polls: 0 }
    }

    /// Call it after each poll that did not end the wait. `false` means that the deadline passed.
    #[inline(always)]
    pub fn pause(&mut self, busy: bool, sleep: impl FnOnce(Option<Instant>)) -> bool {
        let pace = if busy {
            self.pacer.busy();
            self.busy_polls = self.busy_polls.wrapping_add(1);
            if self.busy_polls.is_multiple_of(Self::BUSY_POLLS) {
                Pace::Yielded
            } else {
                Pace::Poll
            }
        } else {
            self.pacer.idle()
        };
        (pace == Pace::Poll && !matches!(self.deadline.0, Limit::After(Duration::ZERO)))
            || self.pause_long(pace, sleep)
    }

    #[cold]
    fn pause_long(&mut self, pace: Pace, sleep: impl FnOnce(Option<Instant>)) -> bool {
        let in_time = !self.deadline.has_passed();
        if in_time && pace == Pace::Sleep {
            sleep(self.deadline.fix());
        }
        in_time
    }
}
