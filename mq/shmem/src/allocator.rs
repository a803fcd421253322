//! Chooses offsets in the symmetric heap.
//!
//! Its records are outside the heap, where no stray put can harm them, and its choices depend only
//! on the calls made. So PEs that make the same calls get the same offsets without talking.

use std::collections::{BTreeMap, BTreeSet};

use halyard_hal::cpu::LINE;

/// A best-fit allocator. Blocks are whole cache lines, so that two never share one.
#[derive(Debug, Default)]
pub struct Allocator {
    /// Lengths by offset. No two free blocks touch.
    free: BTreeMap<usize, usize>,
    /// The free blocks again, as length and offset.
    by_length: BTreeSet<(usize, usize)>,
    used: BTreeMap<usize, usize>,
    untouched: usize,
}

impl Allocator {
    /// An empty heap of `capacity` bytes, which is a whole number of lines.
    pub fn new(capacity: usize) -> Self {
        let mut this = Self::default();
        this.add_free(0, capacity);
        this
    }

    /// The offset from which nothing has ever been given out, so that all is still zero.
    pub fn untouched(&self) -> usize {
        self.untouched
    }

    /// The bytes that are free, in all.
    pub fn free_bytes(&self) -> usize {
        self.free.values().sum()
    }

    /// The length of the block at `offset`, if one starts there.
    pub fn length(&self, offset: usize) -> Option<usize> {
        self.used.get(&offset).copied()
    }

    /// Finds room for `length` bytes, not zero, at a multiple of `alignment`, a power of two.
    pub fn allocate(&mut self, length: usize, alignment: usize) -> Option<usize> {
        let length = length.checked_next_multiple_of(LINE)?;
        let (block, offset) = self.by_length.range((length, 0)..).find_map(|&(room, block)| {
            let offset = block.checked_next_multiple_of(alignment)?;
            (offset - block <= room - length).then_some((block, offset))
        })?;
        self.carve(block, offset, length);
        Some(offset)
    }

    /// Frees the block at `offset`, and returns where the free block that now holds it starts.
    pub fn release(&mut self, offset: usize) -> Option<usize> {
        let mut end = offset + self.used.remove(&offset)?;
        end += self.take_free(end);
        let before = self.free.range(..offset).next_back();
        let start = before.filter(|&(at, room)| at + room == offset).map_or(offset, |(&at, _)| at);
        self.take_free(start);
        self.add_free(start, end - start);
        Some(start)
    }

    /// Gives the block at `offset` a new length, in place if it can, and returns its offset. The
    /// new block may overlap the old. If there is no room, nothing changes.
    pub fn resize(&mut self, offset: usize, length: usize) -> Option<usize> {
        let (former, length) = (self.length(offset)?, length.checked_next_multiple_of(LINE)?);
        let block = self.release(offset)?;
        if length <= block + self.free[&block] - offset {
            self.carve(block, offset, length);
            return Some(offset);
        }
        let moved = self.allocate(length, 1);
        if moved.is_none() {
            self.carve(block, offset, former);
        }
        moved
    }

    /// Uses `length` bytes at `offset`, which lie in the free block at `block`.
    fn carve(&mut self, block: usize, offset: usize, length: usize) {
        let end = block + self.take_free(block);
        self.add_free(block, offset - block);
        self.add_free(offset + length, end - (offset + length));
        self.used.insert(offset, length);
        self.untouched = self.untouched.max(offset + length);
    }

    fn add_free(&mut self, offset: usize, length: usize) {
        if length > 0 {
            self.free.insert(offset, length);
            self.by_length.insert((length, offset));
        }
    }

    fn take_free(&mut self, offset: usize) -> usize {
        let length = self.free.remove(&offset).unwrap_or(0);
        self.by_length.remove(&(length, offset));
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_room_comes_back() {
        const CAPACITY: usize = 1 << 16;
        let (mut heap, mut live, mut seed) = (Allocator::new(CAPACITY), Vec::new(), 1usize);
        let mut random = |limit: usize| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % limit
        };
        for _ in 0..20_000 {
            let (length, alignment, victim) = (1 + random(5000), 1 << random(12), random(40));
            if victim >= live.len() {
                let offset = heap.allocate(length, alignment);
                assert!(offset.is_none_or(|offset| offset % alignment == 0));
                live.extend(offset.map(|offset| (offset, length)));
            } else if random(2) == 0 {
                assert!(heap.release(live.remove(victim).0).is_some());
            } else if let Some(offset) = heap.resize(live[victim].0, length) {
                live[victim] = (offset, length);
            }
            live.sort_unstable();
            assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
            assert!(live.iter().all(|(offset, length)| offset + length <= heap.untouched()));
        }
        live.into_iter().for_each(|(offset, _)| _ = heap.release(offset));
        assert_eq!(heap.allocate(CAPACITY, 1), Some(0));
    }

    #[test]
    fn a_request_that_cannot_be_met_changes_nothing() {
        let mut heap = Allocator::new(1024);
        let block = heap.allocate(512, 1).unwrap();
        assert_eq!((heap.allocate(usize::MAX, 1), heap.resize(block, 1025)), (None, None));
        assert_eq!(heap.release(block + LINE), None);
        assert_eq!((heap.length(block), heap.free_bytes()), (Some(512), 512));
    }
}
