//! The receives that wait for a message.
//!
//! Invariant: every filed receive is older than every unfiled one. So the table is asked first.

use super::habit::Habit;
use super::table::Table;
use super::{Key, MANY_MASKS, Pattern, SHORT_SEARCH};
use crate::list::{List, Nodes};
use crate::slab::Handle;

/// Waiting receives, each with a `T` of the caller's.
#[derive(Default)]
pub struct Posted<T> {
    nodes: Nodes<Entry<T>>,
    unfiled: List,
    posts: u64,
    /// How many of those have left.
    released: u64,
    table: Table,
    /// The age of the newest receive that was ever filed.
    filed_up_to: u64,
    /// The masks of the filed receives, and how many have each.
    masks: Vec<(Key, usize)>,
    habit: Habit,
    /// Searches that had to try more than [`MANY_MASKS`].
    pub linear_searches: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Entry<T> {
    pub pattern: Pattern,
    /// Its place in the order of posting, from 1. It is 0 in a node that is not in use.
    pub age: u64,
    pub value: T,
}

#[inline(always)]
fn handle(index: u32, age: u64) -> Handle {
    Handle(age << 32 | u64::from(index))
}

impl<T: Copy + Default> Posted<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.posts - self.released) as usize
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) -> Handle {
        self.nodes.keep_a_spare();
        let handle = self.push_unfiled(pattern, value).expect("there is a spare node");
        if self.habit.is_scattered() {
            self.file_all();
        }
        handle
    }

    /// [`Posted::push`], unless that would allocate or file.
    #[inline(always)]
    pub fn append(&mut self, pattern: Pattern, value: T) -> Option<Handle> {
        if self.habit.is_scattered() { None } else { self.push_unfiled(pattern, value) }
    }

    #[inline(always)]
    fn push_unfiled(&mut self, pattern: Pattern, value: T) -> Option<Handle> {
        let age = self.posts + 1;
        let index = self.nodes.push_spare(&mut self.unfiled, Entry { pattern, age, value })?;
        self.posts = age;
        Some(handle(index, age))
    }

    /// Every waiting receive, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Handle, &Entry<T>)> {
        let waiting = self.nodes.values().filter(|(_, entry)| entry.age > 0);
        waiting.map(|(index, entry)| (handle(index, entry.age), entry))
    }

    pub fn last_number(&self) -> u64 {
        self.posts
    }

    /// Removes the oldest receive that accepts `key`.
    #[inline(always)]
    pub fn take(&mut self, key: Key) -> Option<&T> {
        let head = self.unfiled.head;
        let index = if self.table.is_empty() && self.nodes.get(head)?.pattern.accepts(key) {
            self.nodes.remove_first(&mut self.unfiled)
        } else {
            self.search(key)?
        };
        Some(self.release(index))
    }

    /// Removes a receive, unless it has left already.
    pub fn remove(&mut self, wanted: Handle) -> Option<Entry<T>> {
        let index = wanted.index();
        let entry =
            *self.nodes.get(index).filter(|it| it.age > 0 && handle(index, it.age) == wanted)?;
        if entry.age <= self.filed_up_to {
            let mask = self.mask_of(entry.pattern).expect("a filed receive's mask is listed");
            self.unfile(index, mask, entry.pattern);
        } else {
            self.nodes.remove(&mut self.unfiled, index);
        }
        self.release(index);
        Some(entry)
    }

    #[inline(always)]
    fn release(&mut self, index: u32) -> &T {
        self.released += 1;
        let entry = self.nodes.release(index);
        entry.age = 0;
        &entry.value
    }

    /// Finds the oldest receive that accepts `key`, and takes it out of its list.
    #[inline(never)]
    fn search(&mut self, key: Key) -> Option<u32> {
        // The usual case, in which there are no ages to compare.
        let found = if let [(ignore, _)] = self.masks[..] {
            self.look_up(key, ignore).map(|(index, entry)| (0, index, entry.age))
        } else {
            self.look_up_under_each_mask(key)
        };
        let Some((mask, index, age)) = found else { return self.search_unfiled(key) };
        self.habit.note_match(age, self.len());
        self.unfile(index, mask, self.nodes.value(index).pattern);
        Some(index)
    }

    /// The oldest filed receive that has this mask and accepts `key`.
    #[inline(always)]
    fn look_up(&self, key: Key, ignore: Key) -> Option<(u32, &Entry<T>)> {
        let wanted = Pattern { key: key.without(ignore), ignore };
        self.nodes.find(self.table.chain(wanted.digest()), |_, entry| entry.pattern == wanted)
    }

    /// The oldest filed receive that accepts `key`: its mask's position, its index and its age.
    #[inline(never)]
    fn look_up_under_each_mask(&mut self, key: Key) -> Option<(usize, u32, u64)> {
        self.linear_searches += u64::from(self.masks.len() > MANY_MASKS);
        let found = self.masks.iter().enumerate().filter_map(|(mask, &(ignore, _))| {
            self.look_up(key, ignore).map(|(index, entry)| (mask, index, entry.age))
        });
        found.min_by_key(|&(.., age)| age)
    }

    #[inline(never)]
    fn search_unfiled(&mut self, key: Key) -> Option<u32> {
        let entries = || self.nodes.walk(self.unfiled.head);
        let near = entries().take(SHORT_SEARCH).find(|(_, entry)| entry.pattern.accepts(key));
        if let Some((index, _)) = near {
            self.nodes.remove(&mut self.unfiled, index);
            return Some(index);
        }
        entries().nth(SHORT_SEARCH)?;
        self.habit.note_long_search();
        self.file_all();
        self.search(key)
    }

    #[inline(never)]
    fn file_all(&mut self) {
        while let Some(&Entry { pattern, .. }) = self.nodes.get(self.unfiled.head) {
            let index = self.nodes.remove_first(&mut self.unfiled);
            self.table.insert(&mut self.nodes, index, |_, entry| entry.pattern.digest());
            match self.mask_of(pattern) {
                Some(mask) => self.masks[mask].1 += 1,
                None => self.masks.push((pattern.ignore, 1)),
            }
        }
        self.filed_up_to = self.posts;
    }

    #[inline(always)]
    fn mask_of(&self, pattern: Pattern) -> Option<usize> {
        self.masks.iter().position(|&(ignore, _)| ignore == pattern.ignore)
    }

    #[inline(always)]
    fn unfile(&mut self, index: u32, mask: usize, pattern: Pattern) {
        self.table.remove(&mut self.nodes, index, pattern.digest());
        self.masks[mask].1 -= 1;
        if self.masks[mask].1 == 0 {
            self.masks.swap_remove(mask);
        }
    }
}
