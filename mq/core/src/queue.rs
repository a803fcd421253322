//! A growing first-in, first-out queue whose items are built in place.
//!
//! `VecDeque::push_back` has its item built on the stack and then copied with wider moves than
//! those that wrote it, which stalls the processor for longer than matching a message takes.

pub struct Queue<T> {
    /// A power of two of them, or none.
    slots: Vec<Option<T>>,
    head: usize,
    tail: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), head: 0, tail: 0 }
    }
}

impl<T> Queue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> T) {
        if self.len() == self.slots.len() {
            self.grow();
        }
        let at = self.tail & (self.slots.len() - 1);
        crate::slab::occupy(&mut self.slots[at], make());
        self.tail += 1;
    }

    #[cold]
    fn grow(&mut self) {
        let length = self.len();
        self.slots.rotate_left(self.head.checked_rem(length).unwrap_or(0));
        self.slots.resize_with((2 * length).max(64), || None);
        (self.head, self.tail) = (0, length);
    }

    /// Has `take` deal with the oldest item where it lies, and drops what it leaves.
    #[inline(always)]
    pub fn pop_with<R>(&mut self, take: impl FnOnce(&mut Option<T>) -> Option<R>) -> Option<R> {
        if self.head == self.tail {
            return None;
        }
        let at = self.head & (self.slots.len() - 1);
        self.head += 1;
        let slot = &mut self.slots[at];
        let taken = take(slot);
        *slot = None;
        taken
    }
}
