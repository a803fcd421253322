//! Growing storage whose handles go stale, so a late or forged one finds nothing.

use std::mem::ManuallyDrop;
use std::ops::{Index, IndexMut};

use crate::list::NONE;

/// An entry's index in the low half, and how often that entry had been freed in the high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    /// A handle that names nothing.
    pub const STALE: Self = Self(u64::MAX);

    #[inline]
    pub fn index(self) -> u32 {
        self.0 as u32
    }
}

pub struct Slab<T> {
    entries: Vec<Entry<T>>,
    free: u32,
    length: usize,
}

struct Entry<T> {
    generation: u32,
    next_free: u32,
    value: Option<T>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: NONE, length: 0 }
    }
}

/// Fills a slot that is known to be empty, with no code to drop what it held.
#[inline(always)]
pub fn occupy<T>(slot: &mut Option<T>, value: T) {
    std::mem::forget(slot.replace(value));
}

const OCCUPIED: &str = "an index in use names an occupied entry";

impl<T> Slab<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Handle {
        // Nothing to drop on unwinding, so that the value can stay in registers.
        let value = ManuallyDrop::new(value);
        self.insert_with(|| ManuallyDrop::into_inner(value))
    }

    /// Inserts a value that is built in place.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Handle {
        let handle = self.next_handle();
        let entry = &mut self.entries[handle.index() as usize];
        self.free = entry.next_free;
        self.length += 1;
        occupy(&mut entry.value, make());
        handle
    }

    /// The handle that the next insertion will get.
    #[inline(always)]
    pub fn next_handle(&mut self) -> Handle {
        if self.free == NONE {
            self.grow();
        }
        self.handle(self.free)
    }

    #[cold]
    fn grow(&mut self) {
        self.free = u32::try_from(self.entries.len()).expect("memory runs out first");
        crate::growth::make_room(&mut self.entries, self.free as usize + 1);
        self.entries.push(Entry { generation: 0, next_free: NONE, value: None });
    }

    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> T {
        self.release(index).value.take().expect(OCCUPIED)
    }

    /// Removes an entry whose value owns nothing, with no code to move or drop it.
    #[inline(always)]
    pub fn forget(&mut self, index: u32) {
        std::mem::forget(self.release(index).value.take());
    }

    #[inline(always)]
    fn release(&mut self, index: u32) -> &mut Entry<T> {
        let entry = &mut self.entries[index as usize];
        assert!(entry.value.is_some(), "{OCCUPIED}");
        entry.generation = entry.generation.wrapping_add(1);
        entry.next_free = std::mem::replace(&mut self.free, index);
        self.length -= 1;
        entry
    }

    #[inline]
    pub fn get(&mut self, handle: Handle) -> Option<&mut T> {
        let entry = self.entries.get_mut(handle.index() as usize)?;
        entry.value.as_mut().filter(|_| u64::from(entry.generation) == handle.0 >> 32)
    }

    #[inline]
    pub fn handle(&self, index: u32) -> Handle {
        Handle(u64::from(self.entries[index as usize].generation) << 32 | u64::from(index))
    }

    /// The indices of the entries that `wanted` accepts.
    pub fn find_all(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        let entries = (0..).zip(&self.entries);
        entries
            .filter(|(_, entry)| entry.value.as_ref().is_some_and(&wanted))
            .map(|(i, _)| i)
            .collect()
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        self.entries[index as usize].value.as_ref().expect(OCCUPIED)
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.entries[index as usize].value.as_mut().expect(OCCUPIED)
    }
}
