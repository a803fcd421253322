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

/// Marks may be this close, or an eighth of their age apart if that is more.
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

    /// Drops marks that a later one is nearly as good as.
    fn thin(&mut self, now: Instant) {
        let mut later: Option<Instant> = None;
        self.marks.reverse();
        self.marks.retain(|&(time, _)| {
            let keep = later.is_none_or(|later| later - time > (now - time) / 8);
            later = if keep { Some(time) } else { later };
            keep
        });
        self.marks.reverse();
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
    fn ages_over_a_day_are_never_too_high_and_seldom_much_too_low() {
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
