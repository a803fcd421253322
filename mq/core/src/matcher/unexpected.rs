//! The messages that wait for a receive.
//!
//! All of them stay in one list, in order of arrival. Each index covers a prefix of that list, up
//! to its cursor, so an arrival need only be appended, and is filed at most once per mask.

use super::habit::Habit;
use super::table::Table;
use super::{Key, MANY_MASKS, Pattern, SHORT_SEARCH};
use crate::list::{List, NONE, Nodes};

#[derive(Default)]
pub struct Unexpected {
    nodes: Nodes<Entry>,
    arrivals: List,
    arrived: u64,
    /// The one last used comes first. Those from `live` on are empty, and kept for their memory.
    indexes: Vec<Index>,
    live: usize,
    habit: Habit,
    /// Searches that walked the list because every index was taken by another mask.
    pub linear_searches: u64,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    key: Key,
    age: u64,
}

#[derive(Default)]
struct Index {
    ignore: Key,
    table: Table,
    nodes: Nodes,
    /// The oldest message that is not filed here, or [`NONE`].
    cursor: u32,
}

impl Index {
    /// Files the messages from the cursor on.
    fn catch_up(&mut self, messages: &Nodes<Entry>) {
        let key_of = |index, _: &()| messages.value(index).key.without(self.ignore);
        for (index, _) in messages.walk(std::mem::replace(&mut self.cursor, NONE)) {
            self.nodes.cover(index);
            self.table.insert(&mut self.nodes, index, key_of);
        }
    }

    /// The oldest filed message whose key is this one, outside the ignored bits.
    #[inline(always)]
    fn look_up(&self, key: Key, messages: &Nodes<Entry>) -> Option<u32> {
        let has_key = |index, _: &()| messages.value(index).key.without(self.ignore) == key;
        self.nodes.find(self.table.chain(key), has_key).map(|(index, _)| index)
    }

    #[inline(always)]
    fn remove(&mut self, index: u32, messages: &Nodes<Entry>) {
        let Entry { key, age } = messages.value(index);
        if messages.get(self.cursor).is_none_or(|unfiled| age < unfiled.age) {
            self.table.remove(&mut self.nodes, index, key.without(self.ignore));
        } else if self.cursor == index {
            self.cursor = messages.next(index);
        }
    }
}

impl Unexpected {
    #[inline]
    pub fn push(&mut self, index: u32, key: Key) {
        self.arrived += 1;
        self.nodes.push(&mut self.arrivals, index, Entry { key, age: self.arrived });
        if self.live > 0 {
            self.tell_indexes(index);
        }
    }

    #[inline(never)]
    fn tell_indexes(&mut self, arrival: u32) {
        for behind in self.indexes[..self.live].iter_mut().filter(|it| it.cursor == NONE) {
            behind.cursor = arrival;
        }
        if self.habit.is_scattered() {
            self.indexes[0].catch_up(&self.nodes);
        }
    }

    /// The key with which `index` last arrived.
    #[inline]
    pub fn key(&self, index: u32) -> Key {
        self.nodes.value(index).key
    }

    /// The place of `index` in the order of arrival, from 1.
    pub fn number(&self, index: u32) -> u64 {
        self.nodes.value(index).age
    }

    pub fn last_number(&self) -> u64 {
        self.arrived
    }

    /// The messages that arrived after the one with this `number`, newest first.
    pub fn since(&self, number: u64) -> impl Iterator<Item = (u32, Key)> {
        let newer = self.nodes.walk_back(self.arrivals).take_while(move |it| it.1.age > number);
        newer.map(|(index, entry)| (index, entry.key))
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u32, Key)> {
        self.nodes.walk(self.arrivals.head).map(|(index, entry)| (index, entry.key))
    }

    /// The oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: Pattern) -> Option<u32> {
        let head = self.arrivals.head;
        if pattern.accepts(self.nodes.get(head)?.key) {
            return Some(head);
        }
        match self.indexes[..self.live].first() {
            Some(index) if index.ignore == pattern.ignore && index.cursor == NONE => {
                index.look_up(pattern.key, &self.nodes)
            }
            _ => self.search(pattern.key, pattern.ignore),
        }
    }

    #[inline(never)]
    fn search(&mut self, key: Key, ignore: Key) -> Option<u32> {
        let accepted = |&(_, other): &(u32, Key)| other.without(ignore) == key;
        let near = self.iter().take(SHORT_SEARCH).find(accepted);
        if near.is_some() || self.iter().nth(SHORT_SEARCH).is_none() {
            return near.map(|(index, _)| index);
        }
        let Some(at) = self.index_for(ignore) else {
            self.linear_searches += 1;
            return self.iter().find(accepted).map(|(index, _)| index);
        };
        self.habit.note_long_search();
        self.indexes.swap(0, at);
        self.indexes[0].catch_up(&self.nodes);
        self.indexes[0].look_up(key, &self.nodes)
    }

    fn index_for(&mut self, ignore: Key) -> Option<usize> {
        let live = &self.indexes[..self.live];
        if let Some(at) = live.iter().position(|index| index.ignore == ignore) {
            return Some(at);
        }
        let drained = live.iter().position(|index| index.table.is_empty());
        let at = drained.or((self.live < MANY_MASKS).then_some(self.live))?;
        if at == self.indexes.len() {
            self.indexes.push(Index::default());
        }
        self.live = self.live.max(at + 1);
        self.indexes[at].ignore = ignore;
        self.indexes[at].cursor = self.arrivals.head;
        Some(at)
    }

    #[inline(always)]
    pub fn remove(&mut self, index: u32) {
        if self.live > 0 {
            return self.remove_indexed(index);
        }
        self.nodes.remove(&mut self.arrivals, index);
    }

    #[inline(never)]
    fn remove_indexed(&mut self, index: u32) {
        self.habit.note_match(self.nodes.value(index).age, self.indexes[0].table.len());
        for each in &mut self.indexes[..self.live] {
            each.remove(index, &self.nodes);
        }
        self.nodes.remove(&mut self.arrivals, index);
        if self.arrivals.is_empty() {
            self.live = self.habit.is_scattered().into();
        }
    }
}
