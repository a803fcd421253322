//! How long operations have been pending, with no clock read when one begins.
//!
//! Operations are numbered as they begin. About once a second, and before it sleeps, the engine
//! marks the time and how far the numbers have come. An operation is at least as old as the first
//! mark that covers it.

use std::time::{Duration, Instant};

/// The series in which operations are numbered.
#[derive(Clone, Copy)]
pub enum Series {
    Posted,
    Unexpected,
    /// Sends that did not leave at once, and receives that have matched.
    Moving,
}

/// The last number given out in each [`Series`].
pub type Numbers = [u64; 3];

/// How close the newest marks may be.
const GRAIN: Duration = Duration::from_secs(1);

pub struct Ages {
    marks: Vec<(Instant, Numbers)>,
    pub moving: u64,
}

impl Default for Ages {
    fn default() -> Self {
        Self { marks: Vec::with_capacity(128), moving: 0 }
    }
}

impl Ages {
    /// The next number in [`Series::Moving`].
    #[inline]
    pub fn number(&mut self) -> u64 {
        self.moving += 1;
        self.moving
    }

    pub fn mark(&mut self, now: Instant, numbers: Numbers) {
        match self.marks[..] {
            [.., (_, last)] if last == numbers => return,
            [.., (earlier, _), _] if now - earlier < GRAIN => _ = self.marks.pop(),
            _ if self.marks.len() == self.marks.capacity() => self.thin(now),
            _ => {}
        }
        self.marks.push((now, numbers));
    }

    /// Drops each mark whose neighbours are no further apart than a third of their age.
    fn thin(&mut self, now: Instant) {
        let mut kept = 1;
        for at in 1..self.marks.len() {
            let earlier = self.marks[kept - 1].0;
            let is_needed = |&(later, _): &(Instant, _)| later - earlier > (now - later) / 3;
            if self.marks.get(at + 1).is_none_or(is_needed) {
                self.marks[kept] = self.marks[at];
                kept += 1;
            }
        }
        self.marks.truncate(kept);
    }

    /// The least time for which the operation with this `number` can have been pending.
    pub fn of(&self, series: Series, number: u64, now: Instant) -> Duration {
        let first = self.marks.partition_point(|(_, numbers)| numbers[series as usize] < number);
        self.marks.get(first).map_or(Duration::ZERO, |&(time, _)| now - time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_over_a_day_are_never_too_high_nor_more_than_a_quarter_too_low() {
        const DAY: u64 = 86_400;
        let (start, mut ages) = (Instant::now(), Ages::default());
        let (room, at) = (ages.marks.capacity(), |second| start + Duration::from_secs(second));
        (1..=DAY).for_each(|second| ages.mark(at(second), [second, 0, 0]));
        assert_eq!(ages.marks.capacity(), room);
        for second in 1..=DAY {
            let (told, real) = (ages.of(Series::Posted, second, at(DAY)).as_secs(), DAY - second);
            assert!((real * 3 / 4..=real).contains(&told), "{told} s for {real} s");
        }
    }
}
