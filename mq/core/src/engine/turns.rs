//! A link's sends in the order of their calls, any of which can be withdrawn cheaply.

use std::collections::VecDeque;

use crate::list::NONE;

/// Each send's number, which only grows, and its index. A withdrawn one leaves a hole, but never at
/// the front.
#[derive(Default)]
pub struct Turns {
    entries: VecDeque<(u64, u32)>,
    holes: usize,
}

impl Turns {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn front(&self) -> Option<&u32> {
        self.entries.front().map(|(_, index)| index)
    }

    #[inline]
    pub fn push_back(&mut self, number: u64, index: u32) {
        self.entries.push_back((number, index));
    }

    #[inline]
    pub fn pop_front(&mut self) {
        self.entries.pop_front();
        self.skip_holes();
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    pub fn withdraw(&mut self, number: u64) {
        let Ok(place) = self.entries.binary_search_by_key(&number, |entry| entry.0) else { return };
        self.entries[place].1 = NONE;
        self.holes += 1;
        self.skip_holes();
        if self.holes > self.entries.len() / 2 {
            self.entries.retain(|entry| entry.1 != NONE);
            self.holes = 0;
        }
    }

    #[inline]
    fn skip_holes(&mut self) {
        while self.holes > 0 && self.entries.pop_front_if(|entry| entry.1 == NONE).is_some() {
            self.holes -= 1;
        }
    }
}
