//! Guesses from the last matches whether the next ones will come in order.
//!
//! While they do not, entries are filed as they come. Otherwise the first search of each burst
//! would file the whole burst, at the moment when somebody waits for it.

use super::SHORT_SEARCH;

/// Matches in a row, each of a newer entry than the last, after which filing stops.
const CONVINCING_RUN: u32 = 64;

#[derive(Default)]
pub struct Habit {
    doubt: u32,
    last_age: u64,
}

impl Habit {
    #[inline(always)]
    pub fn is_scattered(&self) -> bool {
        self.doubt > 0
    }

    pub fn note_long_search(&mut self) {
        self.doubt = CONVINCING_RUN;
    }

    /// In a shallow queue any order is as good as the right one.
    #[inline(always)]
    pub fn note_match(&mut self, age: u64, depth: usize) {
        let in_order = (age > std::mem::replace(&mut self.last_age, age)) | (depth <= SHORT_SEARCH);
        // In scattered traffic this is a coin's toss, which must not become a branch.
        self.doubt =
            std::hint::select_unpredictable(in_order, self.doubt.saturating_sub(1), CONVINCING_RUN);
    }
}
