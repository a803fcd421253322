//! Shares a station's completion queue among its send queues, so that it never overflows.
//!
//! When a connection fails, each request on it gets a completion, whether it asked for one or not. So
//! every request holds an entry until it is retired.

pub struct Budget {
    entries: usize,
    held: usize,
    /// Of those held, the entries of closed queues, whose completions may still be waiting.
    abandoned: usize,
}

impl Budget {
    pub fn new(entries: usize) -> Self {
        Self { entries, held: 0, abandoned: 0 }
    }

    #[inline]
    pub fn free(&self) -> usize {
        self.entries - self.held
    }

    /// How many requests a queue may post. The last quarter goes one at a time to queues that await
    /// no completion, so that peers which take no frames do not hold up the others.
    #[inline]
    pub fn room(&self, awaits_completion: bool) -> usize {
        let ample = self.free().saturating_sub(self.entries / 4);
        ample.max(usize::from(self.free() > 0 && !awaits_completion))
    }

    /// Whether the next request must ask for a completion. One that does not keeps its entry until
    /// that peer is sent more, which may be never.
    #[inline]
    pub fn is_tight(&self) -> bool {
        self.held >= self.entries / 2
    }

    #[inline]
    pub fn take(&mut self, requests: usize) {
        self.held += requests;
    }

    #[inline]
    pub fn give_back(&mut self, requests: usize) {
        self.held -= requests;
    }

    /// These requests were under way on a queue that has been closed.
    pub fn abandon(&mut self, requests: usize) {
        self.abandoned += requests;
    }

    /// A poll has left the completion queue empty.
    #[inline]
    pub fn drained(&mut self) {
        self.held -= std::mem::take(&mut self.abandoned);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRIES: usize = 1024;
    const DEPTH: usize = 64;

    /// Fills the queue of a new peer that takes nothing, and says how many requests that holds.
    fn fill_queue(budget: &mut Budget) -> usize {
        let post =
            |posted: &usize| (budget.room(*posted > 0) > 0).then(|| budget.take(1)).is_some();
        (0..DEPTH).take_while(post).count()
    }

    #[test]
    fn every_request_has_an_entry_however_many_peers_fail() {
        let mut budget = Budget::new(ENTRIES);
        let flushed: usize = (0..10_000).map(|_| fill_queue(&mut budget)).sum();
        assert_eq!(flushed, ENTRIES);
        budget.abandon(flushed);
        assert_eq!(fill_queue(&mut budget), 0);
        budget.drained();
        assert_eq!(fill_queue(&mut budget), DEPTH);
    }

    #[test]
    fn stalled_peers_leave_room_for_others() {
        let mut budget = Budget::new(ENTRIES);
        assert!((0..ENTRIES / 4).all(|_| fill_queue(&mut budget) > 0));
    }

    #[test]
    fn idle_peers_leave_room_for_a_whole_queue() {
        let mut budget = Budget::new(ENTRIES);
        for _ in 0..10_000 {
            let signalled = budget.is_tight();
            budget.take(1);
            budget.give_back(signalled.into());
        }
        assert_eq!(fill_queue(&mut budget), DEPTH);
    }
}
