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
}

#[derive(Clone, Copy, Default)]
struct Node<T> {
    previous: u32,
    next: u32,
    value: T,
}

#[inline(always)]
fn link<T>(nodes: &mut [Node<T>], list: &mut List, index: u32) {
    let previous = std::mem::replace(&mut list.tail, index);
    (nodes[index as usize].previous, nodes[index as usize].next) = (previous, NONE);
    match nodes.get_mut(previous as usize) {
        Some(node) => node.next = index,
        None => list.head = index,
    }
}

/// The nodes of any number of lists, by index. An index is in at most one of them.
///
/// Either the caller chooses every index, or [`Nodes::push_spare`] does.
pub struct Nodes<T = ()> {
    nodes: Vec<Node<T>>,
    /// The top of the stack of released nodes.
    released: u32,
}

impl<T> Default for Nodes<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), released: NONE }
    }
}

impl<T: Copy + Default> Nodes<T> {
    /// Makes sure that there is a node at `index`.
    #[inline(always)]
    pub fn cover(&mut self, index: u32) {
        if index as usize >= self.nodes.len() {
            self.grow(index);
        }
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List, index: u32, value: T) {
        self.cover(index);
        self.nodes[index as usize].value = value;
        self.link(list, index);
    }

    /// Appends a node that is in no list, with the value that it has.
    #[inline(always)]
    pub fn link(&mut self, list: &mut List, index: u32) {
        link(&mut self.nodes, list, index);
    }

    /// Appends `value` at an index that is not in use, if there is one, and returns that.
    #[inline(always)]
    pub fn push_spare(&mut self, list: &mut List, value: T) -> Option<u32> {
        let (index, nodes) = (self.released, &mut self.nodes[..]);
        let node = nodes.get_mut(index as usize)?;
        (self.released, node.value) = (node.next, value);
        link(nodes, list, index);
        Some(index)
    }

    /// Makes sure that there is an index not in use.
    #[inline(always)]
    pub fn keep_a_spare(&mut self) {
        if self.released as usize >= self.nodes.len() {
            self.add_spare();
        }
    }

    #[cold]
    fn add_spare(&mut self) {
        let index = u32::try_from(self.nodes.len()).expect("memory runs out first");
        self.grow(index);
        self.release(index);
    }

    /// Lets [`Nodes::push_spare`] reuse a node that is in no list. It keeps its value till then.
    #[inline(always)]
    pub fn release(&mut self, index: u32) -> &mut T {
        let node = &mut self.nodes[index as usize];
        node.next = std::mem::replace(&mut self.released, index);
        &mut node.value
    }

    /// Every value, in a list or not.
    pub fn values(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(self.nodes.iter().map(|node| &node.value))
    }

    #[cold]
    fn grow(&mut self, index: u32) {
        crate::growth::make_room(&mut self.nodes, index as usize + 1);
        self.nodes.resize(index as usize + 1, Node::default());
    }

    #[inline(always)]
    pub fn remove(&mut self, list: &mut List, index: u32) {
        let nodes = &mut self.nodes[..];
        let Node { previous, next, .. } = nodes[index as usize];
        match nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => list.head = next,
        }
        match nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => list.tail = previous,
        }
    }

    /// Removes the first of a list that is not empty, and returns its index.
    #[inline(always)]
    pub fn remove_first(&mut self, list: &mut List) -> u32 {
        let next = self.next(list.head);
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = NONE,
            None => list.tail = NONE,
        }
        std::mem::replace(&mut list.head, next)
    }

    /// The value at `index`, or `None` for [`NONE`].
    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.nodes.get(index as usize).map(|node| &node.value)
    }

    #[inline]
    pub fn value(&self, index: u32) -> T {
        self.nodes[index as usize].value
    }

    #[inline]
    pub fn next(&self, index: u32) -> u32 {
        self.nodes[index as usize].next
    }

    /// The first index from `start` on that `wanted` accepts. [`Nodes::walk`] may not inline.
    #[inline(always)]
    pub fn find(&self, mut start: u32, wanted: impl Fn(u32, &T) -> bool) -> Option<(u32, &T)> {
        loop {
            let node = self.nodes.get(start as usize)?;
            if wanted(start, &node.value) {
                return Some((start, &node.value));
            }
            start = node.next;
        }
    }

    /// The indices and values of `list`, from its end to its start.
    pub fn walk_back(&self, list: List) -> impl Iterator<Item = (u32, &T)> {
        let mut next = list.tail;
        iter::from_fn(move || {
            let node = self.nodes.get(next as usize)?;
            Some((std::mem::replace(&mut next, node.previous), &node.value))
        })
    }

    /// The indices and values from `start` to the end of its list.
    #[inline]
    pub fn walk(&self, mut start: u32) -> impl Iterator<Item = (u32, &T)> {
        iter::from_fn(move || {
            let node = self.nodes.get(start as usize)?;
            Some((std::mem::replace(&mut start, node.next), &node.value))
        })
    }
}
