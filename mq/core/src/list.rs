//! Doubly linked lists of slab indices, so that any entry leaves its list in constant time.

use std::iter;

/// No index.
pub const NONE: u32 = u32::MAX;

/// The two ends of a list.
#[derive(Clone, Copy)]
pub struct List {
    pub head: u32,
    pub tail: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { head: NONE, tail: NONE }
    }
}

impl List {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NONE
    }

    /// Whether `index` is the first or the last.
    #[inline]
    pub fn has_at_an_end(&self, index: u32) -> bool {
        self.head == index || self.tail == index
    }
}

#[derive(Clone, Copy, Default)]
struct Node<T> {
    previous: u32,
    next: u32,
    value: T,
}

/// The nodes of any number of lists, by index. An index is in at most one of them.
#[derive(Default)]
pub struct Nodes<T = ()>(Vec<Node<T>>);

impl<T: Copy + Default> Nodes<T> {
    #[inline(always)]
    pub fn push(&mut self, list: &mut List, index: u32, value: T) {
        if index as usize >= self.0.len() {
            self.grow(index);
        }
        self.0[index as usize] = Node { previous: list.tail, next: NONE, value };
        match self.0.get_mut(list.tail as usize) {
            Some(tail) => tail.next = index,
            None => list.head = index,
        }
        list.tail = index;
    }

    #[cold]
    fn grow(&mut self, index: u32) {
        crate::growth::make_room(&mut self.0, index as usize + 1);
        self.0.resize(index as usize + 1, Node::default());
    }

    #[inline(always)]
    pub fn remove(&mut self, list: &mut List, index: u32) {
        let Node { previous, next, .. } = self.0[index as usize];
        match self.0.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => list.head = next,
        }
        match self.0.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => list.tail = previous,
        }
    }

    /// The value at `index`, or `None` for [`NONE`].
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.0.get(index as usize).map(|node| &node.value)
    }

    #[inline]
    pub fn value(&self, index: u32) -> T {
        self.0[index as usize].value
    }

    #[inline]
    pub fn next(&self, index: u32) -> u32 {
        self.0[index as usize].next
    }

    /// The indices and values of `list`, from its end to its start.
    pub fn walk_back(&self, list: List) -> impl Iterator<Item = (u32, &T)> {
        let mut next = list.tail;
        iter::from_fn(move || {
            let node = self.0.get(next as usize)?;
            Some((std::mem::replace(&mut next, node.previous), &node.value))
        })
    }

    /// The indices and values from `start` to the end of its list.
    #[inline]
    pub fn walk(&self, mut start: u32) -> impl Iterator<Item = (u32, &T)> {
        iter::from_fn(move || {
            let node = self.0.get(start as usize)?;
            Some((std::mem::replace(&mut start, node.next), &node.value))
        })
    }
}
