//! The messages that wait for a receive.
//!
//! All of them stay in one list, in order of arrival. Each index covers a prefix of that list, up
//! to its cursor, so an arrival is only an append, and a message is filed at most once per mask.

use super::table::Table;
use super::{Key, MAX_TABLES, Pattern, SHORT_SEARCH};
use crate::list::{List, NONE, Nodes};

#[derive(Default)]
pub struct Unexpected {
    nodes: Nodes<Entry>,
    arrivals: List,
    arrived: u64,
    /// Those from `live` on are empty, and kept for their memory.
    indexes: Vec<Index>,
    live: usize,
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
    table: Table,
    nodes: Nodes,
    /// The oldest message that is not filed here, or [`NONE`].
    cursor: u32,
}

impl Unexpected {
    #[inline]
    pub fn push(&mut self, index: u32, key: Key) {
        self.arrived += 1;
        self.nodes.push(&mut self.arrivals, index, Entry { key, age: self.arrived });
        for behind in self.indexes[..self.live].iter_mut().filter(|it| it.cursor == NONE) {
            behind.cursor = index;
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
            Some(head)
        } else {
            self.search(pattern.key, pattern.ignore)
        }
    }

    #[inline(never)]
    fn search(&mut self, key: Key, ignore: Key) -> Option<u32> {
        let pattern = Pattern { key, ignore };
        let live = &self.indexes[..self.live];
        let at = match live.iter().position(|index| index.table.ignore == pattern.ignore) {
            Some(at) => at,
            None => {
                let accepted = |&(_, key): &(u32, Key)| pattern.accepts(key);
                let near = self.iter().take(SHORT_SEARCH).find(accepted);
                if near.is_some() || self.iter().nth(SHORT_SEARCH).is_none() {
                    return near.map(|(index, _)| index);
                }
                let Some(at) = self.start_index(pattern.ignore) else {
                    self.linear_searches += 1;
                    return self.iter().find(accepted).map(|(index, _)| index);
                };
                at
            }
        };
        let Index { table, nodes, cursor } = &mut self.indexes[at];
        let key_of = |index| self.nodes.value(index).key;
        table.oldest(pattern.key, key_of).or_else(|| {
            loop {
                let key = self.nodes.get(*cursor)?.key;
                if pattern.accepts(key) {
                    return Some(*cursor);
                }
                nodes.push(table.list(key, key_of), *cursor, ());
                *cursor = self.nodes.next(*cursor);
            }
        })
    }

    fn start_index(&mut self, ignore: Key) -> Option<usize> {
        let drained = self.indexes[..self.live].iter().position(|index| index.table.is_empty());
        let at = drained.or((self.live < MAX_TABLES).then_some(self.live))?;
        if at == self.indexes.len() {
            self.indexes.push(Index::default());
        }
        self.live = self.live.max(at + 1);
        self.indexes[at].table.ignore = ignore;
        self.indexes[at].cursor = self.arrivals.head;
        Some(at)
    }

    #[inline]
    pub fn remove(&mut self, index: u32) {
        let Entry { key, age } = self.nodes.value(index);
        for Index { table, nodes, cursor } in &mut self.indexes[..self.live] {
            if *cursor == index {
                *cursor = self.nodes.next(index);
            } else if self.nodes.get(*cursor).is_none_or(|unfiled| age < unfiled.age) {
                table.remove(key, index, |list| nodes.remove(list, index));
            }
        }
        self.nodes.remove(&mut self.arrivals, index);
        if self.arrivals.is_empty() {
            self.live = 0;
        }
    }
}
