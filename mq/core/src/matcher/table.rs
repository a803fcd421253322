//! A hash table whose chains are lists of the caller's nodes, oldest first.
//!
//! It holds no keys, so a lookup touches one bucket and then the entry that it was after.

use super::Key;
use crate::list::{List, Nodes};

/// 2⁶⁴ over the golden ratio.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Table {
    /// A power of two of them, at least twice as many as the entries.
    buckets: Vec<List>,
    /// What leaves a bucket's number in a hash's top bits.
    shift: u32,
    length: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self::with_buckets(64)
    }
}

impl Table {
    fn with_buckets(count: usize) -> Self {
        let mut buckets = Vec::new();
        crate::growth::make_room(&mut buckets, count);
        buckets.resize(count, List::default());
        Self { buckets, shift: u64::BITS - count.ilog2(), length: 0 }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Fibonacci hashing. Tags mostly count up, and it gives such a run a bucket for each, so that
    /// the processor can predict the end of every chain.
    #[inline(always)]
    fn bucket(&self, Key(low, high): Key) -> usize {
        const ROOT_OF_TWO: u64 = 0x6a09_e667_f3bc_c909;
        let hash = low.wrapping_mul(GOLDEN).wrapping_add(high.wrapping_mul(ROOT_OF_TWO));
        (hash >> self.shift) as usize
    }

    /// The start of the list that holds every entry with this key, and perhaps others.
    #[inline(always)]
    pub fn chain(&self, key: Key) -> u32 {
        self.buckets[self.bucket(key)].head
    }

    /// Adds a node that is in no list, as the newest. `key_of` gives the key of any node.
    #[inline(always)]
    pub fn insert<T: Copy + Default>(
        &mut self,
        nodes: &mut Nodes<T>,
        index: u32,
        key_of: impl Fn(u32, &T) -> Key,
    ) {
        if 2 * self.length >= self.buckets.len() {
            self.grow(nodes, &key_of);
        }
        let bucket = self.bucket(key_of(index, &nodes.value(index)));
        nodes.link(&mut self.buckets[bucket], index);
        self.length += 1;
    }

    /// Each chain splits in two, so the new ones are in order too.
    #[cold]
    fn grow<T: Copy + Default>(&mut self, nodes: &mut Nodes<T>, key_of: &dyn Fn(u32, &T) -> Key) {
        let old = std::mem::replace(self, Self::with_buckets(2 * self.buckets.len()));
        self.length = old.length;
        for List { head: mut index, .. } in old.buckets {
            while let Some(value) = nodes.get(index) {
                let (next, bucket) = (nodes.next(index), self.bucket(key_of(index, value)));
                nodes.link(&mut self.buckets[bucket], index);
                index = next;
            }
        }
    }

    #[inline(always)]
    pub fn remove<T: Copy + Default>(&mut self, nodes: &mut Nodes<T>, index: u32, key: Key) {
        let bucket = self.bucket(key);
        nodes.remove(&mut self.buckets[bucket], index);
        self.length -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_that_count_up_in_any_bits_spread_over_the_buckets() {
        const COUNT: u32 = 4096;
        for bit in 0..=128 - COUNT.ilog2() {
            let key = |index: u32, _: &()| {
                let bits = u128::from(index) << bit;
                Key(bits as u64, (bits >> 64) as u64)
            };
            let (mut table, mut nodes) = (Table::default(), Nodes::default());
            nodes.cover(COUNT);
            (0..COUNT).for_each(|index| table.insert(&mut nodes, index, key));
            let longest = table.buckets.iter().map(|list| nodes.walk(list.head).count()).max();
            assert!(longest <= Some(8), "from bit {bit}, a chain holds {longest:?}");
        }
    }
}
